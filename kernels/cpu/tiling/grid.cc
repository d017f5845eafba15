#include "kernels/cpu/tiling/grid.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "kernels/cpu/parallel/phase.h"
#include "kernels/cpu/simd/simd.h"
#include "kernels/cpu/simd/tile_layout.h"
#include "kernels/cpu/tiling/rewrite.h"

namespace fanfold::kernels::cpu {
namespace {

using Output = FusedKernel::Output;

constexpr int64_t kWantedTasks = 64;
constexpr int64_t kMinBoxSize = 1 << 14;
constexpr int64_t kMaxBoxSize = 1 << 18;

// A slice aims far below kMaxTaskCost, since costs are rough and slicing adds little work.
constexpr int64_t kSliceCost = kMaxTaskCost / 16;

// A box's accumulators must fit in L2, and are fastest if they fit in L1.
constexpr int64_t kMaxAccumulators = 1 << 15;
constexpr int64_t kPreferredAccumulators = 1 << 12;

// The most consecutive additions of float64 values into one accumulator. Longer sums are split, and
// combined pairwise.
constexpr int64_t kMaxAdditions = 128;

constexpr int64_t kMinResultsPerTile = 8;  // See CompletesInTile.

// The bytes of partial sums, as a share of the bytes of the kernel's tensors.
constexpr double kMaxPartialShare = 0.045;

// A transposed input is read in narrow boxes, so that each cache line serves several rows.
constexpr int64_t kTransposedTile = 64;

// A row kernel's box has about this many points, and at most this many rows.
constexpr int64_t kRowBoxSize = 1 << 14;
constexpr int64_t kMaxBoxRows = 1024;

// With this many rows to a task, a sum of columns has partial sums of 2 to 3% of the tensors.
constexpr int64_t kMinRowsPerSplit = 32;

// From this width on a tile has only one row, so its sums and its row's values stay in registers.
// A stage that only reduces has no chain, and gains later.
constexpr int64_t kMinLoneRow = 48;
constexpr int64_t kMinLoneReducedRow = 192;

Tiling PlanTiling(const Shape& extents, int64_t tile_size) {
  Tiling tiling{static_cast<int>(extents.size()) - 1};
  for (; tiling.cut > 0 && tiling.inner * extents[tiling.cut] <= tile_size; --tiling.cut)
    tiling.inner *= extents[tiling.cut];
  // Chunks have about equal lengths. They are whole strips, unless that makes a tile too large.
  const int64_t extent = extents[tiling.cut];
  const int64_t chunks = std::max<int64_t>(1, (extent * tiling.inner + tile_size / 2) / tile_size);
  tiling.chunk = CeilDiv(extent, chunks);
  const int64_t whole = RoundUp(tiling.chunk, kStrip / std::gcd(kStrip, tiling.inner));
  if (tiling.chunk > 1 && whole * tiling.inner <= 2 * tile_size)
    tiling.chunk = std::min(whole, extent);
  return tiling;
}

// Returns the product of `sizes` over the axes along which `access` moves or, if `moves` is false,
// over the others.
int64_t ProductWhere(bool moves, const Access& access, const Shape& sizes) {
  int64_t product = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if ((access.strides[axis] != 0) == moves) product *= sizes[axis];
  }
  return product;
}

// Starts from one box that covers the kernel, and halves it along one axis at a time, always where
// that costs least.
class GridPlanner {
 public:
  GridPlanner(const FusedKernel& kernel, int64_t tile_size)
      : kernel_(kernel), traffic_(static_cast<double>(TrafficBytes(kernel))) {
    const bool transposes = std::ranges::none_of(kernel.outputs, &Output::reduces) &&
                            kernel.extents.back() > 2 * kTransposedTile &&
                            std::ranges::any_of(kernel.inputs, [](const Access& input) {
                              return input.strides.back() > 1;
                            });
    grid_ = {PlanTiling(kernel.extents, transposes ? kTransposedTile : tile_size), kernel.extents,
             Shape(kernel.extents.size(), 1)};
    if (transposes) grid_ = Resized(grid_.tiling.cut, grid_.tiling.chunk);
    for (const Output& output : kernel.outputs) {
      if (output.reduces() && !CompletesInTile(kernel, grid_.tiling, output))
        reductions_.push_back(&output);
    }
  }

  Grid Plan() && {
    const int64_t total = ElementCount(kernel_.extents);
    // A kernel that computes nothing needs more elements to pay for a task.
    const int64_t worthwhile = (kernel_.code.size() == 1 ? 4 : 2) * kMinBoxSize;
    const int64_t least = std::clamp(CeilDiv(total, 4), kMinBoxSize, worthwhile);
    const int64_t volume = std::clamp(CeilDiv(total, kWantedTasks), least, kMaxBoxSize);
    const auto accumulators = [&](const Grid& grid) {
      return Sum([&](const Output& o) { return grid.Footprint(o); });
    };
    const auto any = [](const Grid&) { return true; };
    Shrink(accumulators, kMaxAccumulators, any);
    for (const Output* output : reductions_) {
      const bool adds = output->store_op == Primitive::kSum || output->store_op == Primitive::kMean;
      if (adds && kernel_.code[output->value].dtype == DType::kFloat64) {
        Shrink([&](const Grid& grid) { return Additions(grid, *output); }, kMaxAdditions, any);
      }
    }
    Shrink([](const Grid& grid) { return ElementCount(grid.box); }, volume + volume / 8,
           [&](const Grid& grid) {
             return PartialShare(grid) <= kMaxPartialShare &&
                    RunLength(grid) >= std::min<int64_t>(RunLength(grid_), 256);
           });
    Shrink(accumulators, kPreferredAccumulators, [&](const Grid& grid) {
      return PartialShare(grid) <= PartialShare(grid_) && RunLength(grid) >= 2048 &&
             ElementCount(grid.box) >= 4 * kMinBoxSize;
    });
    grid_.economical = PartialShare(grid_) <= kMaxPartialShare &&
                       grid_.tasks() >= std::min<int64_t>(total / kMaxBoxSize, 4);
    return grid_;
  }

 private:
  template <typename Measure>
  double Sum(Measure measure) const {
    double sum = 0;
    for (const Output* output : reductions_) sum += static_cast<double>(measure(*output));
    return sum;
  }

  double PartialShare(const Grid& grid) const {
    return Sum([&](const Output& o) {
             return grid.Splits(o) > 1 ? 8 * grid.Splits(o) * OutputSize(kernel_, o) : 0;
           }) /
           traffic_;
  }

  // The number of consecutive elements that a box covers in a tensor of the kernel's full shape.
  int64_t RunLength(const Grid& grid) const {
    int64_t length = 1;
    for (size_t axis = grid.box.size(); axis-- > 0;) {
      length *= grid.box[axis];
      if (grid.counts[axis] > 1) break;
    }
    return length;
  }

  // The number of consecutive additions into one accumulator. Each tile, or each set of tile sums,
  // makes one.
  int64_t Additions(const Grid& grid, const Output& output) const {
    const int cut = grid.tiling.cut;
    Shape tiles = grid.box;
    std::fill(tiles.begin() + cut, tiles.end(), 1);
    const int64_t rows = ProductWhere(false, output.access, tiles);
    if (output.access.strides[cut] != 0) return rows;
    const int64_t chunks = CeilDiv(grid.box[cut], grid.tiling.chunk);
    if (!UsesTileSums(kernel_, grid.tiling, output)) return rows * chunks;
    return rows + std::max(chunks, kMaxAdditions - rows);
  }

  Grid Resized(int axis, int64_t extent) const {
    Grid grid = grid_;
    grid.box[axis] = extent;
    grid.counts[axis] = CeilDiv(kernel_.extents[axis], extent);
    return grid;
  }

  // Halves the box until `measure` is at most `bound`, or until no allowed halving lowers it.
  template <typename Measure, typename Allowed>
  void Shrink(Measure measure, int64_t bound, Allowed allowed) {
    const auto cost = [&](const Grid& grid) {
      return 4 * PartialShare(grid) + 128.0 / RunLength(grid);
    };
    while (measure(grid_) > bound) {
      std::optional<Grid> best;
      for (int axis = 0; axis <= grid_.tiling.cut; ++axis) {
        const int64_t half =
            RoundUp(CeilDiv(grid_.box[axis], 2), axis == grid_.tiling.cut ? grid_.tiling.chunk : 1);
        if (half >= grid_.box[axis]) continue;
        Grid halved = Resized(axis, half);
        if (measure(halved) < measure(grid_) && allowed(halved) &&
            (!best || cost(halved) < cost(*best)))
          best = std::move(halved);
      }
      if (!best) return;
      grid_ = *std::move(best);
    }
  }

  const FusedKernel& kernel_;
  const double traffic_;
  std::vector<const Output*> reductions_;
  Grid grid_;
};

}  // namespace

Shape Tiling::Extents(const Shape& kernel_extents) const {
  Shape tile(kernel_extents.begin() + cut, kernel_extents.end());
  tile[0] = chunk;
  return tile;
}

int64_t Grid::passes() const {
  int64_t passes = 1;
  for (size_t axis = 0; axis < slice.size(); ++axis) passes *= CeilDiv(box[axis], slice[axis]);
  return passes;
}

bool Grid::Resumes(const Output& output) const {
  return !slice.empty() &&
         ProductWhere(false, output.access, slice) < ProductWhere(false, output.access, box);
}

int64_t Grid::Splits(const Output& output) const {
  return CeilDiv(ProductWhere(false, output.access, counts), boxes_per_task);
}
int64_t Grid::Footprint(const Output& output) const {
  return ProductWhere(true, output.access, box);
}

void SliceBoxes(double cost_per_element, Grid& grid) {
  const auto cost = [&](const Shape& extents) {
    return cost_per_element * static_cast<double>(ElementCount(extents));
  };
  if (cost(grid.box) <= kMaxTaskCost) return;
  grid.slice = grid.box;
  for (int axis = 0; axis <= grid.tiling.cut; ++axis) {
    const int64_t unit = axis == grid.tiling.cut ? grid.tiling.chunk : 1;
    int64_t& extent = grid.slice[axis];
    while (extent > unit && cost(grid.slice) > kSliceCost)
      extent = RoundUp(CeilDiv(extent, 2), unit);
  }
}

int64_t OutputSize(const FusedKernel& kernel, const Output& output) {
  return ProductWhere(true, output.access, kernel.extents);
}

int64_t TrafficBytes(const FusedKernel& kernel) {
  int64_t bytes = 0;
  const auto add = [&](const Access& access) {
    bytes =
        AddBytes(bytes, ProductWhere(true, access, kernel.extents) * ElementBytes(access.dtype));
  };
  for (const Access& input : kernel.inputs) add(input);
  for (const Output& output : kernel.outputs) add(output.access);
  return bytes;
}

bool CompletesInTile(const FusedKernel& kernel, const Tiling& tiling, const Output& output) {
  const Shape& strides = output.access.strides;
  const int outside = tiling.cut + (tiling.chunk < kernel.extents[tiling.cut] ? 1 : 0);
  return std::count(strides.begin(), strides.begin() + outside, 0) == 0 &&
         tiling.size() >=
             kMinResultsPerTile * (ElementCount(kernel.extents) / OutputSize(kernel, output));
}

bool UsesTileSums(const FusedKernel& kernel, const Tiling& tiling, const Output& output) {
  const ReductionLayout layout =
      ReductionLayoutOf(tiling.Extents(kernel.extents), tiling.Strides(output.access));
  // There must be enough tiles to pay for reducing the tile sums. Fewer will do for a chain, which
  // adds to them as it computes.
  const int64_t min_tiles = layout.length < 8 ? 4 : (kernel.code.size() > 1 ? 8 : 32);
  return !layout.keeps_first_axis && layout.length != 0 &&
         kernel.extents[tiling.cut] >= min_tiles * tiling.chunk;
}

Grid PlanRowGrid(const FusedKernel& kernel) {
  const Shape& extents = kernel.extents;
  const int64_t width = extents.back();
  const int64_t most_rows = std::clamp<int64_t>(kRowBoxSize / width, 1, kMaxBoxRows);
  Grid grid{.box = extents, .counts = Shape(extents.size(), 1)};
  int64_t rows = 1;
  bool whole = true;  // Whether a box covers all of each later axis.
  for (size_t axis = extents.size() - 1; axis-- > 0;) {
    grid.counts[axis] = CeilDiv(extents[axis], whole ? most_rows / rows : 1);
    grid.box[axis] = CeilDiv(extents[axis], grid.counts[axis]);
    rows *= grid.box[axis];
    whole = whole && grid.counts[axis] == 1;
  }
  const bool sums_columns = std::ranges::any_of(kernel.outputs, [](const Output& output) {
    return output.reduces() && output.access.strides.back() != 0;
  });
  const int64_t volume = std::clamp(ElementCount(extents) / kWantedTasks, kMinBoxSize, kMaxBoxSize);
  grid.boxes_per_task =
      CeilDiv(std::max(volume / width, sums_columns ? kMinRowsPerSplit : 1), rows);
  grid.boxes_per_task = CeilDiv(grid.boxes(), grid.tasks());
  return grid;
}

Grid PlanStageGrid(const FusedKernel& stage, Grid grid, int64_t tile_size) {
  const int last = static_cast<int>(stage.extents.size()) - 1;
  const bool has_rows = stage.extents.size() == grid.box.size();
  grid.box.resize(last + 1);
  grid.counts.resize(last + 1);
  if (has_rows &&
      stage.extents[last] >= (IsPureReduction(stage) ? kMinLoneReducedRow : kMinLoneRow)) {
    grid.tiling = PlanTiling({stage.extents[last]}, tile_size);
    grid.tiling.cut = last;
  } else {
    grid.tiling = PlanTiling(stage.extents, std::min(tile_size, ElementCount(grid.box)));
    grid.tiling.chunk = std::min(grid.tiling.chunk, grid.box[grid.tiling.cut]);
  }
  return grid;
}

Grid PlanGrid(const FusedKernel& kernel, int64_t tile_size) {
  return GridPlanner(kernel, tile_size).Plan();
}

}  // namespace fanfold::kernels::cpu
