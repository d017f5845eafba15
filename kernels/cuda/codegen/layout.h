// How the points of a fused kernel are assigned to threads; see device/reduce.h. The layout depends
// on the kernel alone, never on a card or an address, and therefore so does the order of every sum.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_LAYOUT_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_LAYOUT_H_

#include <cstdint>
#include <vector>

#include "kernels/cuda/codegen/lower.h"

namespace fanfold::kernels::cuda {

inline constexpr int64_t kWarpThreads = 32;

// The part of a fused kernel that one launch computes. `kernel` has only the code and inputs that
// this part needs.
struct Pass {
  FusedKernel kernel;

  // The strides of the reductions that threads accumulate. Empty if there are none.
  Shape sum_strides;

  // Whether the pass also has crossing reductions, which reduce the innermost axis while the
  // accumulated ones keep it. For those, each warp writes one partial sum at each step of its
  // sweep.
  bool crossed = false;

  bool Accumulates(const FusedKernel::Output& output) const {
    return output.reduces() && output.access.strides == sum_strides;
  }
};

struct Layout {
  // The distance between the lanes of a pack, and between packs, for an access with these strides.
  int64_t LaneGap(const Shape& strides) const;
  Shape PackStrides(Shape strides) const;

  // Whether the pack axis is kept, so that each lane has a sum of its own.
  bool KeepsLanes() const;

  // A pack is `lanes` points along one axis. The points are adjacent if that allows wide accesses.
  // Otherwise they are spread evenly over the axis, so that neighbouring threads read neighbouring
  // elements.
  int lanes = 1;
  int pack_axis = 0;
  bool adjacent = true;
  int64_t axis_packs = 0;

  // The extents in packs. For a crossed pass, the innermost is padded to whole warps.
  Shape packs;
  std::vector<int> kept_axes, swept_axes;
  int64_t kept_packs = 1, swept_packs = 1;

  int unroll = 1;  // The packs that a thread has in flight.

  // A map is a pass with no sums and no transpose. It uses none of the fields after this one.
  bool is_map = false;
  int64_t groups = 1, depth = 1, width = 1;
  int64_t tiles = 1, chunks = 1, chunk_packs = 1;
};

Layout ChooseLayout(const Pass& pass, const LowerOptions& options);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_LAYOUT_H_
