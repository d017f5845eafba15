// Cuts a fused kernel's points into boxes, one for each task, and boxes into tiles. The grid
// depends on shapes alone, and therefore so does the order of every sum.

#ifndef FANFOLD_KERNELS_CPU_TILING_GRID_H_
#define FANFOLD_KERNELS_CPU_TILING_GRID_H_

#include <cstdint>

#include "kernels/core/plan.h"

namespace fanfold::kernels::cpu {

// A tile covers `chunk` indices of the axis `cut`, and the whole of each later axis. For example,
// [N,3] has tiles of [384,3], and [N,8192] has tiles of [2048].
struct Tiling {
  int64_t size() const { return chunk * inner; }

  // A whole tile's extents, and an access's strides along them.
  Shape Extents(const Shape& kernel_extents) const;
  std::span<const int64_t> Strides(const Access& access) const {
    return std::span(access.strides).subspan(cut);
  }

  int cut = 0;
  int64_t chunk = 1;
  int64_t inner = 1;  // The product of the extents after `cut`.
};

struct Grid {
  int64_t boxes() const { return ElementCount(counts); }
  int64_t tasks() const { return CeilDiv(boxes(), boxes_per_task); }

  // The number of slices in a box. The box's task runs one slice in each pass.
  int64_t passes() const;

  // Whether boxes are sliced along an axis that this output reduces. If so, a box's sums are kept
  // among the partial sums between passes.
  bool Resumes(const FusedKernel::Output& output) const;

  // The number of tasks that contribute to each element of a reduction. If there are several, each
  // writes a set of partial sums, which is called a split.
  int64_t Splits(const FusedKernel::Output& output) const;

  // The number of accumulators that one box needs.
  int64_t Footprint(const FusedKernel::Output& output) const;

  Tiling tiling;
  Shape box;     // A box's extents. The last box along an axis may be shorter.
  Shape counts;  // The number of boxes along each axis.
  Shape slice;   // A slice's extents, or empty if each box runs whole.

  // Above 1 only in a row kernel, whose boxes are small enough to stay in the cache from stage to
  // stage. A task's boxes share their sums of columns.
  int64_t boxes_per_task = 1;

  // Whether partial sums stay a small share of the tensors, with enough tasks for the threads. If
  // not, reductions along different axes are better run as separate kernels.
  bool economical = true;
};

Grid PlanGrid(const FusedKernel& kernel, int64_t tile_size);

// Returns the grid of a row kernel, whose boxes hold whole rows. It has no tiling yet.
Grid PlanRowGrid(const FusedKernel& kernel);

// Returns that grid for one of the kernel's stages, which may lack the last axis.
Grid PlanStageGrid(const FusedKernel& stage, Grid grid, int64_t tile_size);

// Cuts boxes that cost too much for one task into slices. PlanGrid leaves boxes that large where
// partial sums would outweigh the tensors, as in the sum of a broadcast.
void SliceBoxes(double cost_per_element, Grid& grid);

// The number of elements in an output.
int64_t OutputSize(const FusedKernel& kernel, const FusedKernel::Output& output);

// The total bytes of the kernel's inputs and outputs.
int64_t TrafficBytes(const FusedKernel& kernel);

// Whether each tile completes many elements of a reduction, as in [N,4] to [N,1]. Those are then
// written straight away, and a box needs no accumulators.
bool CompletesInTile(const FusedKernel& kernel, const Tiling& tiling,
                     const FusedKernel::Output& output);

// Whether a reduction goes through tile sums, which are one accumulator for each element of a tile.
// A row of tiles is first accumulated into them, and they are then reduced into the box's
// accumulators. That turns narrow columns, as in [N,3] to [3], into wide ones.
bool UsesTileSums(const FusedKernel& kernel, const Tiling& tiling,
                  const FusedKernel::Output& output);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_GRID_H_
