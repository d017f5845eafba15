#include "client/cpp/calls/call.h"

#include <algorithm>
#include <bit>

#include "absl/strings/escaping.h"
#include "client/cpp/calls/outputs.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {
namespace {

bool IsUtf8(std::string_view text) {
  constexpr uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  for (size_t i = 0; i < text.size();) {
    const auto lead = static_cast<uint8_t>(text[i++]);
    const int length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4) return false;
    uint32_t point = lead & (0x7FU >> length);
    for (int rest = length - 1; rest > 0; --rest) {
      if (i == text.size() || (text[i] & 0xC0) != 0x80) return false;
      point = point << 6 | (text[i++] & 0x3F);
    }
    const bool surrogate = point >= 0xD800 && point <= 0xDFFF;
    if (point < kSmallest[length] || point > 0x10FFFF || surrogate) return false;
  }
  return true;
}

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

}  // namespace

void RequireUtf8(const std::string& text, const char* what) {
  if (!IsUtf8(text)) {
    FailInvalid(what, " \"", absl::CHexEscape(text.substr(0, 100)), "\" is not UTF-8");
  }
}

bool Request::IsStateful() const {
  return graph == nullptr || !options.if_version.empty() ||
         std::ranges::any_of(inputs, [](const auto& input) {
           return input.second.template get_if<Resident>() != nullptr;
         });
}

bool Request::Writes() const {
  return verb == Verb::kRun ? graph->HasUpdates() : verb != Verb::kExplain && verb != Verb::kGet;
}

bool Request::IsRepeatable() const {
  const Outputs outputs(options.out);
  for (const auto& [input_name, operand] : inputs) {
    const auto* input = operand.get_if<Tensor>();
    if (input != nullptr && outputs.Overlap(*input)) return false;
  }
  return !Writes();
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
