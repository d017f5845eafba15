// How the points of a fused kernel are dealt to threads; see device/reduce.h. It follows from the
// kernel alone, never from a card or an address, and so does the order of every sum.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_LAYOUT_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_LAYOUT_H_

#include <cstdint>
#include <vector>

#include "kernels/cuda/codegen/lower.h"

namespace fanfold::kernels::cuda {

inline constexpr int64_t kWarpThreads = 32;

// What one launch does of a fused kernel. `kernel` has only the code and inputs that it needs.
struct Pass {
  FusedKernel kernel;

  // The strides of the reductions that threads accumulate. Empty if there are none.
  Shape sum_strides;

  // Whether there are other reductions, which cross those: they reduce the innermost axis, where
  // those keep it. Each warp leaves them one sum for each step of its sweep.
  bool crossed = false;

  bool Accumulates(const FusedKernel::Output& output) const {
    return output.reduces() && output.access.strides == sum_strides;
  }
};

struct Layout {
  // The distance between the lanes of a pack, and between packs, for an access with these strides.
  int64_t LaneGap(const Shape& strides) const;
  Shape PackStrides(Shape strides) const;

  bool KeepsLanes() const;

  // A pack is `lanes` points along one axis. They are neighbours where that allows wide accesses,
  // and otherwise are spread evenly over the axis, so that neighbouring threads stay together.
  int lanes = 1;
  int pack_axis = 0;
  bool adjacent = true;
  int64_t axis_packs = 0;

  // The extents in packs. For a crossed pass, the innermost is padded to whole warps.
  Shape packs;
  std::vector<int> kept_axes, swept_axes;
  int64_t kept_packs = 1, swept_packs = 1;

  // The rest is unused by a plain map.
  bool is_map = false;
  int64_t groups = 1, depth = 1, width = 1;
  int64_t tiles = 1, chunks = 1, chunk_packs = 1;
  int unroll = 1;
};

Layout ChooseLayout(const Pass& pass, const LowerOptions& options);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_LAYOUT_H_
