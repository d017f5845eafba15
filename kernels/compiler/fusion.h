// Gathers the stored terms into as few kernels as their dependencies allow.

#ifndef FANFOLD_KERNELS_COMPILER_FUSION_H_
#define FANFOLD_KERNELS_COMPILER_FUSION_H_

#include <span>
#include <vector>

#include "kernels/compiler/storage.h"
#include "kernels/core/plan.h"
#include "kernels/ops/graph.h"

namespace fanfold::kernels {

// Returns the kernels, in order, that store the terms in `wanted`, none of which may be a reshape
// or an input. A slot's number is that of the term it holds. The kernels' heap stays counted in the
// graph's meter.
absl::StatusOr<std::vector<Kernel>> Fuse(const Graph& graph, std::span<const TermId> wanted,
                                         bool fuse);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_FUSION_H_
