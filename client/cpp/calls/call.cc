#include "client/cpp/calls/call.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "client/cpp/calls/outputs.h"
#include "client/cpp/calls/utf8.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {
namespace {

void ValidateText(const Graph& graph) {
  for (const Graph::Node& node : graph.nodes) {
    RequireUtf8(node.op, "the op");
    for (const Attribute& attribute : node.attributes) {
      RequireUtf8(attribute.name, "the attribute");
      if (const auto* text = std::get_if<std::string>(&attribute.value)) {
        RequireUtf8(*text, "the attribute value");
      }
    }
  }
}

bool NamesResident(const NamedOperands& inputs) {
  return std::ranges::any_of(inputs, [](const auto& input) {
    return input.second.template get_if<Resident>() != nullptr;
  });
}

}  // namespace

bool Request::IsStateful() const {
  return graph == nullptr || !options.if_version.empty() || NamesResident(inputs);
}

bool Request::MayWrite(const ReadOnlyOps& read_only_ops) const {
  if (verb != Verb::kRun) return verb != Verb::kExplain && verb != Verb::kGet;
  return NamesResident(inputs) && !std::ranges::all_of(graph->nodes, [&](const Graph::Node& node) {
           return read_only_ops.contains(absl::AsciiStrToLower(node.op));
         });
}

bool Request::IsRepeatable(const ReadOnlyOps& read_only_ops) const {
  const Outputs outputs(options.out);
  for (const auto& [input_name, operand] : inputs) {
    const auto* input = operand.get_if<Tensor>();
    if (input != nullptr && outputs.Overlap(*input)) return false;
  }
  return !MayWrite(read_only_ops);
}

void Request::Validate() const {
  if (graph) ValidateText(*graph);
  RequireUtf8(name, "the name");
  for (const auto& [guarded, version] : options.if_version) RequireUtf8(guarded, "the name");
  for (const auto& [input_name, operand] : inputs) {
    RequireUtf8(input_name, "the name");
    if (const auto* resident = operand.get_if<Resident>()) RequireUtf8(resident->name, "the name");
    if (const auto* tensor = operand.get_if<Tensor>(); tensor != nullptr && !*tensor) {
      FailInvalid(base::Quote(input_name), " holds no tensor");
    }
  }
  if (verb == Verb::kGet && !options.if_version.empty()) {
    FailInvalid("a get takes no if_version; GetWithVersion returns the version");
  }
  Outputs::Validate(options.out, verb == Verb::kRun   ? graph->outputs.size()
                                 : verb == Verb::kGet ? 1
                                                      : 0);
}

}  // namespace fanfold::internal
