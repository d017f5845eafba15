// The inner loops, each over one tile. The Choose functions pick the build for the best instruction
// set that the machine has. No loop's result depends on alignment.

#ifndef FANFOLD_KERNELS_CPU_SIMD_H_
#define FANFOLD_KERNELS_CPU_SIMD_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>

#include "kernels/core/primitive.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/layout.h"

namespace fanfold::kernels::cpu {

std::string InstructionSet();

inline constexpr int64_t kLine = 64;  // The bytes in a cache line.

// Elementwise loops work in whole strips, so they read and write up to the next multiple of this.
inline constexpr int64_t kStrip = 64;

// Memory that a loop asks for as it goes, for a later tile. Requests spread evenly over a tile's
// loops keep memory busy; in bursts they only stall.
struct Prefetch {
  static constexpr int64_t kMostBytes = 256;

  void Next() {
    for (uintptr_t part = 0; part < kMostBytes / kLine; ++part)
      __builtin_prefetch(
          reinterpret_cast<const void*>(address + part * (bytes * kLine / kMostBytes)));
    address += bytes;
  }

  uintptr_t address = 0;  // It need not be valid.
  uintptr_t bytes = 0;    // For each strip.
};

// One elementwise primitive. Its operands and result are indices into a table of pointers.
struct Step {
  // False if an operand is outside the primitive's domain.
  using Function = bool (*)(const Step& step, std::byte* const* values, int64_t count,
                            Prefetch prefetch);

  Function function = nullptr;
  uint16_t result = 0;
  uint16_t arity = 0;
  std::array<uint16_t, kMaxAddends> operands{};

  // kStrip, or 0 for an operand that is the same all over the tile and is held as one strip.
  std::array<uint8_t, kMaxAddends> advance{};
};

// `operand` is the last operand's dtype.
Step::Function ChooseStep(Primitive op, DType operand, DType result);

// Copies `count` elements into a tile, and may write up to a strip past them. It reads no more than
// `available` bytes from `source` on.
using GatherFunction = void (*)(const std::byte* source, int64_t available, const Runs& runs,
                                int64_t count, std::byte* tile);
GatherFunction ChooseGather(int64_t element_bytes);

// A memcpy that bypasses the caches. Call FinishStreaming before another thread reads the result.
// `prefetch` advances for each cache line.
using StreamFunction = void (*)(const std::byte* source, int64_t bytes, std::byte* destination,
                                Prefetch prefetch);
StreamFunction ChooseStream();
void FinishStreaming();

// Memory delivers far more when it is read in several distant places at once.
inline constexpr int64_t kStrands = 4;

// Tiles to fold together: `count` is 1 or kStrands, and the gaps between them are in elements.
struct Strands {
  int64_t count = 1;
  int64_t tile_gap = 0;
  int64_t sum_gap = 0;
  int64_t lookahead = 0;  // From each element to the one to prefetch.
};

// A fold may read this many elements past its tile, and rewrite as many accumulators unchanged.
inline constexpr int64_t kFoldSlack = 4;

// Folds `count` elements into WideDType accumulators.
using FoldFunction = void (*)(const std::byte* tile, int64_t count, const Folding& folding,
                              const Strands& strands, std::byte* sums);

// `dtype` is float32, float64, int32 or int64; for sums and means also a 16-bit float.
FoldFunction ChooseFold(Primitive reduction, DType dtype);

// Sums consecutive rows straight into the result, which has their dtype and the strands' sum_gap.
using ShortSumFunction = void (*)(const std::byte* tile, int64_t rows, int64_t length,
                                  const Strands& strands, std::byte* result);

// Null unless the rows are a vector or two of float32 or float64.
ShortSumFunction ChooseShortSum(DType dtype, int64_t length);

// What `join`, which is kAdd, kMaximum or kMinimum, starts from.
template <typename Wide>
Wide Identity(Primitive join) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (join == Primitive::kAdd) return 0;
  return Convert<Wide>(join == Primitive::kMaximum ? -kInfinity : kInfinity);
}

// Sets accumulators to the reduction's identity.
void ResetSums(Primitive reduction, DType dtype, int64_t count, std::byte* sums);

// Converts exactly `count` accumulators to `dtype`, dividing float ones by `divisor` first.
using RoundFunction = void (*)(const std::byte* sums, int64_t count, double divisor,
                               std::byte* out);
RoundFunction ChooseRound(DType dtype);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_H_
