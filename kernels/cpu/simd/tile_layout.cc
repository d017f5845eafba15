#include "kernels/cpu/simd/tile_layout.h"

#include <algorithm>

namespace fanfold::kernels::cpu {
namespace {

// Returns the offset of each point of the first `axes` axes, in row-major order.
template <typename Offset>
std::vector<Offset> OffsetsOf(const Shape& extents, std::span<const int64_t> strides, int axes) {
  std::vector<Offset> offsets = {0};
  for (int axis = axes; axis-- > 0;) {
    const size_t inner = offsets.size();
    offsets.resize(inner * extents[axis]);
    for (size_t i = inner; i < offsets.size(); ++i) offsets[i] = offsets[i - inner] + strides[axis];
  }
  return offsets;
}

// Each shuffle takes as many of the next elements as one window holds.
void AddShuffles(const std::vector<int64_t>& offsets, int64_t bytes, GatherLayout& layout) {
  const int64_t window = GatherLayout::Shuffle::kWindow / bytes;
  layout.span = (offsets.back() + window) * bytes;
  if (layout.span > kMaxShuffledBytes) return;
  for (size_t first = 0, end = 0; first < offsets.size(); first = end) {
    int64_t low = offsets[first], high = low;
    for (; end < std::min(offsets.size(), first + window); ++end) {
      if (std::max(high, offsets[end]) - std::min(low, offsets[end]) >= window) break;
      low = std::min(low, offsets[end]);
      high = std::max(high, offsets[end]);
    }
    GatherLayout::Shuffle shuffle{
        {}, static_cast<uint16_t>(low * bytes), static_cast<uint16_t>((end - first) * bytes)};
    for (int64_t i = 0; i < shuffle.bytes; ++i)
      shuffle.picks[i] = (offsets[first + i / bytes] - low) * bytes + i % bytes;
    layout.shuffles.push_back(shuffle);
  }
  if (2 * layout.shuffles.size() > offsets.size()) layout.shuffles = {};
}

}  // namespace

GatherLayout GatherLayoutOf(const Shape& tile, std::span<const int64_t> strides,
                            int64_t element_bytes) {
  GatherLayout layout{tile.back(), strides.back()};
  int axes = static_cast<int>(tile.size()) - 1;
  for (; axes > 0 && (tile[axes - 1] == 1 || strides[axes - 1] == layout.stride * layout.length);
       --axes)
    layout.length *= tile[axes - 1];
  if (axes == 0) return {0, layout.stride, {0}};
  const bool short_runs = layout.stride > 1
                              ? layout.length < 8
                              : layout.length * element_bytes < GatherLayout::Shuffle::kWindow;
  if (short_runs) {
    layout.length = 1;
    axes = static_cast<int>(tile.size());
  }
  layout.starts = OffsetsOf<int64_t>(tile, strides, axes);
  if (short_runs) AddShuffles(layout.starts, element_bytes, layout);
  return layout;
}

ReductionLayout ReductionLayoutOf(const Shape& tile, std::span<const int64_t> strides) {
  ReductionLayout layout{strides.back() == 0, 1, {}, {}, strides[0] != 0};
  int axes = static_cast<int>(tile.size());
  for (; axes > 0 && (tile[axes - 1] == 1 || (strides[axes - 1] == 0) == layout.rows); --axes)
    layout.length *= tile[axes - 1];
  if (axes == 0) return {layout.rows};
  Shape kept = tile, reduced = tile;
  for (int axis = 0; axis < axes; ++axis) (strides[axis] == 0 ? kept : reduced)[axis] = 1;
  const Shape dense = DenseStrides(tile);
  layout.kept = OffsetsOf<int32_t>(kept, dense, axes);
  layout.reduced = OffsetsOf<int32_t>(reduced, dense, axes);
  return layout;
}

}  // namespace fanfold::kernels::cpu
