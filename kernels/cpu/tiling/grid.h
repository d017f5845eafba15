// How a fused kernel's points are cut into boxes, one for each task, and boxes into tiles.
// It depends on shapes alone, and so does the order of every sum.

#ifndef FANFOLD_KERNELS_CPU_TILING_GRID_H_
#define FANFOLD_KERNELS_CPU_TILING_GRID_H_

#include <cstdint>

#include "kernels/core/plan.h"

namespace fanfold::kernels::cpu {

// A tile is `chunk` steps along the axis `cut`, with all of each later axis: [N,3] has tiles of
// [384,3], and [N,8192] has tiles of [2048].
struct Tiling {
  int64_t size() const { return chunk * inner; }

  // A whole tile's extents, and an access's strides along them.
  Shape Extents(const Shape& kernel_extents) const;
  std::span<const int64_t> Strides(const Access& access) const {
    return std::span(access.strides).subspan(cut);
  }

  int cut = 0;
  int64_t chunk = 1;
  int64_t inner = 1;  // The elements in one step.
};

struct Grid {
  int64_t tasks() const { return ElementCount(counts); }

  // The slices of one box, which its task runs in a pass each.
  int64_t passes() const;

  // Whether a box is sliced along an axis that this reduction folds. Its sums then wait among the
  // partial sums from pass to pass.
  bool Resumes(const FusedKernel::Output& output) const;

  // How many boxes fold into each element of a reduction. If several, each leaves partial sums.
  int64_t Splits(const FusedKernel::Output& output) const;

  // The accumulators that one box needs.
  int64_t Footprint(const FusedKernel::Output& output) const;

  Tiling tiling;
  Shape box;     // Its extents; the last one along an axis may be shorter.
  Shape counts;  // Boxes along each axis.
  Shape slice;   // Its extents. Empty if a box is run whole.

  // Whether partial sums stay a small share of the tensors, with enough tasks to go round. If not,
  // reductions along different axes are better done in a pass each.
  bool economical = true;
};

Grid PlanGrid(const FusedKernel& kernel, int64_t tile_size);

// Boxes stay large where partial sums would outweigh the tensors, as in the sum of a broadcast.
// This cuts those that cost too much for one task into slices.
void SliceBoxes(double cost_per_element, Grid& grid);

// The elements of an output.
int64_t OutputSize(const FusedKernel& kernel, const FusedKernel::Output& output);

// The bytes of all inputs and outputs.
int64_t TrafficBytes(const FusedKernel& kernel);

// Whether each tile completes many of a reduction's elements, as in [N,4] to [N,1]. They are then
// written at once, and a box needs no accumulators.
bool CompletesInTile(const FusedKernel& kernel, const Tiling& tiling,
                     const FusedKernel::Output& output);

// Whether a reduction's tiles are first folded on top of each other, and the result into the
// accumulators. That turns narrow columns, as in [N,3] to [3], into wide ones.
bool UsesTileSums(const FusedKernel& kernel, const Tiling& tiling,
                  const FusedKernel::Output& output);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_GRID_H_
