// Errors that belong to one node of a program.

#ifndef FANFOLD_KERNELS_CORE_NODE_STATUS_H_
#define FANFOLD_KERNELS_CORE_NODE_STATUS_H_

#include <optional>
#include <string_view>

#include "absl/status/status.h"

namespace fanfold::kernels {

// Returns the status with a node's label in front of its message. NodeOf then gives that node.
absl::Status AtNode(const absl::Status& status, int node, std::string_view label);
std::optional<int> NodeOf(const absl::Status& status);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_NODE_STATUS_H_
