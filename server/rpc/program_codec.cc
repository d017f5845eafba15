#include "server/rpc/program_codec.h"

#include "server/rpc/tensor_codec.h"

namespace fanfold::server {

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

std::unique_ptr<v1::ExplainResponse> EncodeExplanation(const kernels::Explanation& explanation) {
  auto response = std::make_unique<v1::ExplainResponse>();
  for (const kernels::Explanation::Kernel& kernel : explanation.kernels) {
    v1::ExplainResponse::Kernel& out = *response->add_kernels();
    out.set_kind(kernel.kind);
    out.mutable_shape()->Add(kernel.shape.begin(), kernel.shape.end());
    out.mutable_nodes()->Add(kernel.nodes.begin(), kernel.nodes.end());
    out.set_summary(kernel.summary);
  }
  response->mutable_folded()->Add(explanation.folded.begin(), explanation.folded.end());
  response->mutable_dead()->Add(explanation.dead.begin(), explanation.dead.end());
  response->set_peak_bytes(explanation.peak_bytes);
  response->set_text(explanation.text);
  response->set_dot(explanation.dot);
  return response;
}

}  // namespace fanfold::server
