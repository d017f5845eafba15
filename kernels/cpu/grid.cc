#include "kernels/cpu/grid.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace fanfold::kernels::cpu {
namespace {

using Output = FusedKernel::Output;

constexpr int64_t kWantedTasks = 64;
constexpr int64_t kSmallestBox = 1 << 14;
constexpr int64_t kLargestBox = 1 << 18;

// A box's accumulators must fit in L2, and are best in L1.
constexpr int64_t kMostAccumulators = 1 << 15;
constexpr int64_t kFewAccumulators = 1 << 12;

// The most float64 additions in a row into one accumulator. Beyond it, sums are pairwise.
constexpr int64_t kLongestChain = 128;

constexpr double kPartialShare = 0.045;

// A transposed input is read in narrow boxes, so that each cache line serves several rows.
constexpr int64_t kTransposedTile = 64;

Tiling PlanTiling(const Shape& extents, int64_t tile_size) {
  Tiling tiling{static_cast<int>(extents.size()) - 1};
  for (; tiling.cut > 0 && tiling.inner * extents[tiling.cut] <= tile_size; --tiling.cut)
    tiling.inner *= extents[tiling.cut];
  // Chunks of about equal length, in whole strips where that does not make a tile too large.
  const int64_t extent = extents[tiling.cut];
  const int64_t chunks = std::max<int64_t>(1, (extent * tiling.inner + tile_size / 2) / tile_size);
  tiling.chunk = CeilDiv(extent, chunks);
  const int64_t whole = RoundUp(tiling.chunk, kStrip / std::gcd(kStrip, tiling.inner));
  if (whole * tiling.inner <= 2 * tile_size) tiling.chunk = std::min(whole, extent);
  return tiling;
}

// The product of `sizes` over the axes that an access moves along, or over the others.
int64_t ProductWhere(bool moves, const Access& access, const Shape& sizes) {
  int64_t product = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if ((access.strides[axis] != 0) == moves) product *= sizes[axis];
  }
  return product;
}

// Halves the box along one axis at a time, always where that costs least.
class GridPlanner {
 public:
  GridPlanner(const FusedKernel& kernel, int64_t tile_size)
      : kernel_(kernel), traffic_(static_cast<double>(TrafficBytes(kernel))) {
    for (const Output& output : kernel.outputs) {
      if (output.reduces()) reductions_.push_back(&output);
    }
    const bool transposes = reductions_.empty() && kernel.extents.back() > 2 * kTransposedTile &&
                            std::ranges::any_of(kernel.inputs, [](const Access& input) {
                              return input.strides.back() > 1;
                            });
    grid_ = {PlanTiling(kernel.extents, transposes ? kTransposedTile : tile_size), kernel.extents,
             Shape(kernel.extents.size(), 1)};
    if (transposes) grid_ = Resized(grid_.tiling.cut, grid_.tiling.chunk);
  }

  Grid Plan() && {
    const int64_t total = ElementCount(kernel_.extents);
    const int64_t volume = std::clamp(CeilDiv(total, kWantedTasks), kSmallestBox, kLargestBox);
    const auto accumulators = [&](const Grid& grid) {
      return Sum([&](const Output& o) { return grid.Footprint(o); });
    };
    const auto any = [](const Grid&) { return true; };
    Shrink(accumulators, kMostAccumulators, any);
    for (const Output* output : reductions_) {
      const bool adds = output->ending == Primitive::kSum || output->ending == Primitive::kMean;
      if (adds && kernel_.code[output->value].dtype == DType::kFloat64) {
        Shrink([&](const Grid& grid) { return Chain(grid, *output); }, kLongestChain, any);
      }
    }
    Shrink([](const Grid& grid) { return ElementCount(grid.box); }, volume + volume / 8,
           [&](const Grid& grid) {
             return PartialShare(grid) <= kPartialShare &&
                    RunLength(grid) >= std::min<int64_t>(RunLength(grid_), 256);
           });
    Shrink(accumulators, kFewAccumulators, [&](const Grid& grid) {
      return PartialShare(grid) <= PartialShare(grid_) && RunLength(grid) >= 2048 &&
             ElementCount(grid.box) >= 4 * kSmallestBox;
    });
    grid_.economical = PartialShare(grid_) <= kPartialShare &&
                       grid_.tasks() >= std::min<int64_t>(total / kLargestBox, 4);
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

  // The consecutive elements of a full-size tensor that a box covers.
  int64_t RunLength(const Grid& grid) const {
    int64_t length = 1;
    for (size_t axis = grid.box.size(); axis-- > 0;) {
      length *= grid.box[axis];
      if (grid.counts[axis] > 1) break;
    }
    return length;
  }

  // The additions in a row into one accumulator. A reduced last axis is summed apart, in lanes.
  int64_t Chain(const Grid& grid, const Output& output) const {
    const auto [cut, chunk, inner] = grid.tiling;
    Shape steps = grid.box;
    const int64_t chunks = CeilDiv(std::exchange(steps[cut], chunk), chunk);
    steps.back() = 1;
    const int64_t each_chunk = ProductWhere(false, output.access, steps);
    if (output.access.strides[cut] != 0) return each_chunk;
    return StacksTiles(kernel_, grid.tiling, output)
               ? each_chunk + std::max(chunks, kLongestChain - each_chunk)
               : each_chunk * chunks;
  }

  Grid Resized(int axis, int64_t extent) const {
    Grid grid = grid_;
    grid.box[axis] = extent;
    grid.counts[axis] = CeilDiv(kernel_.extents[axis], extent);
    return grid;
  }

  // Until the measure is at most `bound`, or no allowed halving lowers it.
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

Runs Tiling::RunsOf(const Shape& extents, const Shape& strides, int64_t shortest) const {
  Shape tile(extents.begin() + cut, extents.end());
  tile[0] = chunk;
  Runs runs{tile.back(), strides.back()};
  int axis = static_cast<int>(tile.size()) - 2;
  for (; axis >= 0 && (tile[axis] == 1 || strides[cut + axis] == runs.stride * runs.length); --axis)
    runs.length *= tile[axis];
  if (axis < 0) return {0, runs.stride, {0}};
  if (runs.length < shortest && runs.stride != 0) runs.length = 1;
  for (int64_t index = 0; index < size(); index += runs.length) {
    runs.starts.push_back(OffsetOf(index, tile, std::span(strides).subspan(cut)));
  }
  return runs;
}

int64_t Grid::Splits(const Output& output) const {
  return ProductWhere(false, output.access, counts);
}
int64_t Grid::Footprint(const Output& output) const {
  return ProductWhere(true, output.access, box);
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

bool StacksTiles(const FusedKernel& kernel, const Tiling& tiling, const Output& output) {
  const Shape& strides = output.access.strides;
  const bool keeps_some = std::any_of(strides.begin() + tiling.cut, strides.end(),
                                      [](int64_t stride) { return stride != 0; });
  const bool pays =
      kernel.extents.back() < 64 || kernel.code[output.value].dtype == DType::kFloat64;
  return strides[tiling.cut] == 0 && keeps_some && pays &&
         kernel.extents[tiling.cut] >= 4 * tiling.chunk;
}

Grid PlanGrid(const FusedKernel& kernel, int64_t tile_size) {
  return GridPlanner(kernel, tile_size).Plan();
}

}  // namespace fanfold::kernels::cpu
