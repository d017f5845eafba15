// Puts updates last, so that a run can be stopped until its first write to a resident tensor.

#ifndef FANFOLD_KERNELS_COMPILER_UPDATE_ORDER_H_
#define FANFOLD_KERNELS_COMPILER_UPDATE_ORDER_H_

#include "absl/status/statusor.h"
#include "kernels/core/plan.h"
#include "kernels/ops/graph.h"

namespace fanfold::kernels {

// Takes a plan whose kernels and results hold term numbers in place of slots. Moves the kernels
// that could update a tensor in place to the end, along with a little work that depends on them,
// and returns where that tail begins. No kernel in the tail can fail, and its work is in proportion
// to the updated tensors. An update that more work depends on stays ahead of the tail.
absl::StatusOr<int> MoveUpdatesLast(const Graph& graph, Plan& plan);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_UPDATE_ORDER_H_
