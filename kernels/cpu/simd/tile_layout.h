// Where a tile's elements lie in an input, and where they go in a reduction.

#ifndef FANFOLD_KERNELS_CPU_SIMD_TILE_LAYOUT_H_
#define FANFOLD_KERNELS_CPU_SIMD_TILE_LAYOUT_H_

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/shape.h"

namespace fanfold::kernels::cpu {

// The most elements in a tile, and the most bytes of input that a shuffled tile may span.
inline constexpr int64_t kMaxTileSize = 4096;
inline constexpr int64_t kMaxShuffledBytes = 8192;

// Where a tile's elements lie in an input: in runs of `length` elements, which are `stride` apart
// within a run.
struct GatherLayout {
  // Picks the tile's next `bytes` from one window of the input, which may cover several short runs.
  struct Shuffle {
    static constexpr int64_t kWindow = 16;

    std::array<uint8_t, kWindow> picks;
    uint16_t window;  // The window's offset in the input, in bytes.
    uint16_t bytes;
  };

  int64_t length = 0;  // 0 if the whole tile is one run.
  int64_t stride = 0;
  std::vector<int64_t> starts;

  // If there are any, they are a faster way to gather the same tile.
  std::vector<Shuffle> shuffles;

  int64_t span = 0;  // The bytes of input that the windows cover.
};

// How a tile reduces into its accumulators, which are consecutive. The tile is made of runs of
// `length` consecutive elements, and a run starts at each sum of a `kept` and a `reduced` offset.
struct ReductionLayout {
  bool rows = false;   // Whether a run reduces into one accumulator, and not into `length` of them.
  int64_t length = 0;  // 0 if the whole tile is one run.
  std::vector<int32_t> kept, reduced;

  // If true, a short tile has fewer `kept` offsets, and otherwise fewer `reduced` ones.
  bool keeps_first_axis = true;
};

// The runs of one particular tile, which may be shorter than a whole one.
struct RunPattern {
  int64_t length;
  const int32_t* kept;
  int64_t kept_count;
  const int32_t* reduced;
  int64_t reduced_count;
};

inline RunPattern PatternOf(const ReductionLayout& layout, int64_t count) {
  static constexpr int32_t kOnly = 0;
  if (layout.length == 0) return {count, &kOnly, 1, &kOnly, 1};
  RunPattern p{layout.length, layout.kept.data(), std::ssize(layout.kept), layout.reduced.data(),
               std::ssize(layout.reduced)};
  if (const int64_t whole = p.length * p.kept_count * p.reduced_count; count < whole) {
    int64_t& fewer = layout.keeps_first_axis ? p.kept_count : p.reduced_count;
    fewer = fewer * count / whole;
  }
  return p;
}

// `tile` has the tile's extents, and `strides` the access's strides along those axes.
GatherLayout GatherLayoutOf(const Shape& tile, std::span<const int64_t> strides,
                            int64_t element_bytes);
ReductionLayout ReductionLayoutOf(const Shape& tile, std::span<const int64_t> strides);

// The layout in which each element has an accumulator of its own.
inline const ReductionLayout& ElementwiseLayout() {
  static const ReductionLayout kLayout;
  return kLayout;
}

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_TILE_LAYOUT_H_
