// Merges the kernel of one stored term into an earlier fused kernel over the same points.
//
// If the term uses that kernel's reductions along rows, as the parts of a softmax or a norm do, the
// result is a row kernel. The reductions become instructions, and whatever is computed from them
// for each row is computed again inside the kernel.

#ifndef FANFOLD_KERNELS_COMPILER_MERGE_H_
#define FANFOLD_KERNELS_COMPILER_MERGE_H_

#include <vector>

#include "kernels/compiler/storage.h"
#include "kernels/core/plan.h"

namespace fanfold::kernels {

struct MergeContext {
  const Graph& graph;
  const Storage& storage;
  const std::vector<int>& writers;  // By slot: the last kernel that writes it, or -1.
  int target;                       // The position of the kernel to merge into.
};

// Whether the output reduces the kernel's last axis, and keeps all the others.
bool ReducesRows(const FusedKernel& kernel, const FusedKernel::Output& output);

// `part` has one output. Returns false, with `target` unchanged, if the part needs something that
// is not known by then, or if the kernel would be too large.
bool Merge(const MergeContext& context, const Kernel& part, Kernel& target);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_MERGE_H_
