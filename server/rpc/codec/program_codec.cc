#include "server/rpc/codec/program_codec.h"

namespace fanfold::server {

kernels::Attribute DecodeAttribute(const v1::Attribute& given) {
  switch (given.value_case()) {
    case v1::Attribute::kInteger:
      return {given.name(), given.integer()};
    case v1::Attribute::kNumber:
      return {given.name(), given.number()};
    case v1::Attribute::kFlag:
      return {given.name(), given.flag()};
    case v1::Attribute::kText:
      return {given.name(), given.text()};
    default:
      return {given.name(), kernels::Shape(given.ints().begin(), given.ints().end())};
  }
}

kernels::Node DecodeNode(const v1::Node& given) {
  kernels::Node node{given.op(),
                     {given.inputs().begin(), given.inputs().end()},
                     {given.outputs().begin(), given.outputs().end()}};
  for (const v1::Attribute& attribute : given.attributes())
    node.attributes.push_back(DecodeAttribute(attribute));
  return node;
}

kernels::Program DecodeProgram(const v1::Program& given) {
  kernels::Program program{{}, {given.outputs().begin(), given.outputs().end()}};
  program.nodes.reserve(given.nodes_size());
  for (const v1::Node& node : given.nodes()) program.nodes.push_back(DecodeNode(node));
  return program;
}

}  // namespace fanfold::server
