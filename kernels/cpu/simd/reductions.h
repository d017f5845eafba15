// The loops that reduce a tile into accumulators. Whatever the reduction, its accumulators are
// called sums.

#ifndef FANFOLD_KERNELS_CPU_SIMD_REDUCTIONS_H_
#define FANFOLD_KERNELS_CPU_SIMD_REDUCTIONS_H_

#include <cstddef>
#include <cstdint>
#include <limits>

#include "kernels/core/primitive.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/simd/tile_layout.h"

namespace fanfold::kernels::cpu {

// The number of tiles that a reduction reads together. Memory has far more bandwidth when it is
// read in several distant places at once.
inline constexpr int64_t kInterleaveWays = 4;

// Distant tiles that are reduced in one call. All distances are in elements.
struct Interleave {
  int64_t ways = 1;       // The number of tiles: 1 or kInterleaveWays.
  int64_t tile_gap = 0;   // From one tile to the next.
  int64_t sum_gap = 0;    // From one tile's accumulators to the next tile's.
  int64_t lookahead = 0;  // From an element to the one to prefetch.
};

// A ReduceFunction may read this many elements past its tile, and may rewrite as many accumulators
// past its own with their old values.
inline constexpr int64_t kReduceOverrun = 4;

// Reduces `count` elements of each tile into accumulators of the tile's WideDType.
using ReduceFunction = void (*)(const std::byte* tile, int64_t count, const ReductionLayout& layout,
                                const Interleave& interleave, std::byte* sums);

// `dtype` is float32, float64, int32 or int64. For sums and means it may also be a 16-bit float.
ReduceFunction ChooseReduce(Primitive reduction, DType dtype);

// Sums consecutive rows straight into the result, which has the rows' dtype. The results of
// interleaved tiles lie `sum_gap` apart. With `stream`, they bypass the caches if they are aligned.
using ShortSumFunction = void (*)(const std::byte* tile, int64_t rows, const Interleave& interleave,
                                  bool stream, std::byte* result);

// Returns null unless the rows are float32 or float64, and 2 to 4 elements long.
ShortSumFunction ChooseShortSum(DType dtype, int64_t length);

// The identity of `combine`, which is kAdd, kMaximum or kMinimum.
template <typename Wide>
Wide Identity(Primitive combine) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (combine == Primitive::kAdd) return 0;
  return Convert<Wide>(combine == Primitive::kMaximum ? -kInfinity : kInfinity);
}

// Sets accumulators to the reduction's identity.
void ResetSums(Primitive reduction, DType dtype, int64_t count, std::byte* sums);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_REDUCTIONS_H_
