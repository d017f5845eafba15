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

void DecodeNode(const v1::Node& given, kernels::Node& node) {
  node.op = given.op();
  node.inputs.reserve(given.inputs_size());
  node.outputs.reserve(given.outputs_size());
  for (const std::string& input : given.inputs()) node.inputs.push_back(input);
  for (const std::string& output : given.outputs()) node.outputs.push_back(output);
  for (const v1::Attribute& attribute : given.attributes())
    node.attributes.push_back(DecodeAttribute(attribute));
}

void DecodeProgram(const v1::Program& given, kernels::Program& program) {
  program.outputs.reserve(given.outputs_size());
  for (const std::string& output : given.outputs()) program.outputs.push_back(output);
  program.nodes.reserve(given.nodes_size());
  for (const v1::Node& node : given.nodes()) DecodeNode(node, program.nodes.emplace_back());
}

}  // namespace fanfold::server
