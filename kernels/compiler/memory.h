// Gives each stored term its slot.

#ifndef FANFOLD_KERNELS_COMPILER_MEMORY_H_
#define FANFOLD_KERNELS_COMPILER_MEMORY_H_

#include "kernels/core/plan.h"
#include "kernels/ops/graph.h"

namespace fanfold::kernels {

// Takes a plan whose kernels and results name terms where slots belong. Makes its slots and
// arguments, and lets intermediates whose lives do not overlap share workspace. Updates go
// last, and only there may they take the memory of inputs.
absl::Status AssignMemory(const Graph& graph, Plan& plan);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_MEMORY_H_
