#include "client/cpp/calls/graph.h"

#include "absl/strings/match.h"

namespace fanfold::internal {

size_t ResultCount(const std::string& op) {
  return absl::EqualsIgnoreCase(op, "broadcast_gradient_args") ? 2 : 1;
}

}  // namespace fanfold::internal
