// Cuts a row kernel into stages. Each is a fused kernel with no reduction in its code, and a box of
// rows goes through all of them while it is in the cache.
//
// For a softmax, the first stage finds each row's maximum, the second keeps the powers and sums
// them, and the third divides. Whatever is computed once for each row, such as a norm's root, has
// stages of its own that lack the last axis.

#ifndef FANFOLD_KERNELS_CPU_TILING_ROW_STAGES_H_
#define FANFOLD_KERNELS_CPU_TILING_ROW_STAGES_H_

#include <vector>

#include "kernels/core/plan.h"

namespace fanfold::kernels::cpu {

struct RowStages {
  std::vector<FusedKernel> stages;
  int64_t box_bytes = 0;  // The memory of TileProgram::kBoxSlot.
};

// `box` has the extents of one box, which covers whole rows that follow each other.
RowStages SplitIntoStages(const FusedKernel& kernel, const Shape& box);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_ROW_STAGES_H_
