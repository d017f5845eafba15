// Chooses the loop for a reduction, and starts its accumulators.

#ifndef FANFOLD_KERNELS_CPU_SIMD_REDUCTIONS_H_
#define FANFOLD_KERNELS_CPU_SIMD_REDUCTIONS_H_

#include <cstddef>
#include <cstdint>
#include <limits>

#include "kernels/core/primitive.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/simd/tile_layout.h"

namespace fanfold::kernels::cpu {

// Memory delivers far more when it is read in several distant places at once.
inline constexpr int64_t kInterleaveWays = 4;

// Tiles to fold together: `count` is 1 or kInterleaveWays, and the gaps between them are in
// elements.
struct Interleave {
  int64_t ways = 1;
  int64_t tile_gap = 0;
  int64_t sum_gap = 0;
  int64_t lookahead = 0;  // From each element to the one to prefetch.
};

// A fold may read this many elements past its tile, and rewrite as many accumulators unchanged.
inline constexpr int64_t kReduceOverrun = 4;

// Folds `count` elements into WideDType accumulators.
using ReduceFunction = void (*)(const std::byte* tile, int64_t count, const ReductionLayout& layout,
                                const Interleave& interleave, std::byte* sums);

// `dtype` is float32, float64, int32 or int64; for sums and means also a 16-bit float.
ReduceFunction ChooseReduce(Primitive reduction, DType dtype);

// Sums consecutive rows straight into the result, which has their dtype and the strands' sum_gap.
using ShortSumFunction = void (*)(const std::byte* tile, int64_t rows, int64_t length,
                                  const Interleave& interleave, std::byte* result);

// Null unless the rows are a vector or two of float32 or float64.
ShortSumFunction ChooseShortSum(DType dtype, int64_t length);

// What `combine`, which is kAdd, kMaximum or kMinimum, starts from.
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
