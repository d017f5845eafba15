// Gathers the stored terms into as few kernels as their dependencies allow.

#ifndef FANFOLD_KERNELS_COMPILER_FUSION_H_
#define FANFOLD_KERNELS_COMPILER_FUSION_H_

#include <span>
#include <vector>

#include "kernels/compiler/storage.h"
#include "kernels/core/plan.h"
#include "kernels/ops/graph.h"

namespace fanfold::kernels {

// The kernels, in order, that store `wanted`, which holds no reshape and no input. Slots are
// numbered as the terms they hold. The graph's meter goes on counting them.
absl::StatusOr<std::vector<Kernel>> Fuse(const Graph& graph, std::span<const TermId> wanted,
                                         bool fuse);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_FUSION_H_
