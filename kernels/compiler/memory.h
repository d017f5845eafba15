// Gives each stored term its slot.

#ifndef FANFOLD_KERNELS_COMPILER_MEMORY_H_
#define FANFOLD_KERNELS_COMPILER_MEMORY_H_

#include "kernels/core/plan.h"
#include "kernels/ops/graph.h"

namespace fanfold::kernels {

// Takes a plan whose kernels and results hold term numbers in place of slots. Creates its slots and
// arguments, and lets intermediates share workspace if their lifetimes do not overlap. It also
// moves updates last, and only there may they overwrite inputs.
absl::Status AssignMemory(const Graph& graph, Plan& plan);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_MEMORY_H_
