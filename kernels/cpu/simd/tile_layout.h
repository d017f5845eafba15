// Where a tile's elements lie in an input, and where they go in a reduction.

#ifndef FANFOLD_KERNELS_CPU_SIMD_TILE_LAYOUT_H_
#define FANFOLD_KERNELS_CPU_SIMD_TILE_LAYOUT_H_

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/shape.h"

namespace fanfold::kernels::cpu {

// No tile has more elements, and no shuffled one spans more bytes.
inline constexpr int64_t kMaxTileSize = 4096;
inline constexpr int64_t kMaxShuffledBytes = 8192;

// Runs of `length` elements, `stride` apart within a run.
struct GatherLayout {
  // Picks the tile's next `bytes` from a window of the input, which serves several short runs.
  struct Shuffle {
    static constexpr int64_t kWindow = 16;

    std::array<uint8_t, kWindow> picks;
    uint16_t window;  // Its offset in bytes.
    uint16_t bytes;
  };

  int64_t length = 0;  // 0 if the whole tile is one run.
  int64_t stride = 0;
  std::vector<int64_t> starts;
  std::vector<Shuffle> shuffles;  // If any, they cover the tile too, and faster.
  int64_t span = 0;               // The bytes that the windows lie in.
};

// Runs of `length` consecutive elements, one at each sum of a `kept` and a `reduced` offset. A
// tile's accumulators are consecutive.
struct ReductionLayout {
  bool rows = false;   // A run folds into one accumulator, and otherwise into `length` of them.
  int64_t length = 0;  // 0 if the whole tile is one run.
  std::vector<int32_t> kept, reduced;
  bool keeps_first_axis = true;  // Then a short tile has fewer of `kept`, and else of `reduced`.
};

// The runs of one tile, which may be short of a whole one.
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

// A tile with an accumulator for each element.
inline const ReductionLayout& ElementwiseLayout() {
  static const ReductionLayout kLayout;
  return kLayout;
}

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_TILE_LAYOUT_H_
