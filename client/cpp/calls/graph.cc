#include "client/cpp/calls/graph.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {
namespace {

constexpr int64_t kMostResults = 1 << 16;

const Attribute& RequireAttribute(const std::string& op, const Attributes& attributes,
                                  const char* name) {
  const auto found = std::ranges::find(attributes, name, &Attribute::name);
  if (found == attributes.end()) FailInvalid(op, " needs the attribute ", name);
  return *found;
}

}  // namespace

size_t ResultCount(const std::string& op, const Attributes& attributes) {
  int64_t count = absl::EqualsIgnoreCase(op, "broadcast_gradient_args") ? 2 : 1;
  if (absl::EqualsIgnoreCase(op, "split")) {
    const auto* sizes = std::get_if<Shape>(&RequireAttribute(op, attributes, "sizes").value);
    if (sizes != nullptr) count = std::ssize(*sizes);
  } else if (absl::EqualsIgnoreCase(op, "unstack")) {
    const auto* num = std::get_if<int64_t>(&RequireAttribute(op, attributes, "num").value);
    if (num != nullptr) count = *num;
  }
  if (count < 1 || count > kMostResults)
    FailInvalid(op, " must have from 1 to ", kMostResults, " results, not ", count);
  return count;
}

}  // namespace fanfold::internal
