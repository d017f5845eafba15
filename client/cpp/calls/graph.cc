#include "client/cpp/calls/graph.h"

#include <algorithm>

#include "absl/strings/match.h"

namespace fanfold::internal {

bool Graph::HasUpdates() const {
  return std::ranges::any_of(nodes, [](const Node& node) {
    return absl::StartsWithIgnoreCase(node.op, "assign") ||
           absl::StartsWithIgnoreCase(node.op, "apply_");
  });
}

size_t ResultCount(const std::string& op) {
  return absl::EqualsIgnoreCase(op, "broadcast_gradient_args") ? 2 : 1;
}

}  // namespace fanfold::internal
