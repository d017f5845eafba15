// The inner loops, each over one tile. The Choose functions pick the build for the best instruction
// set that the machine has. No loop's result depends on alignment.

#ifndef FANFOLD_KERNELS_CPU_SIMD_H_
#define FANFOLD_KERNELS_CPU_SIMD_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/core/primitive.h"

namespace fanfold::kernels::cpu {

std::string InstructionSet();

inline constexpr int64_t kLine = 64;  // The bytes in a cache line.

// Elementwise loops work in whole strips, so they read and write up to the next multiple of this.
inline constexpr int64_t kStrip = 32;

// Memory that a loop asks for as it goes, for a later tile. Requests spread evenly over a tile's
// loops keep memory busy; in bursts they only stall.
struct Prefetch {
  static constexpr int64_t kMostBytes = 128;

  void Next() {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
    __builtin_prefetch(reinterpret_cast<const void*>(address + bytes / 2));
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

// Two primitives in one loop, rounding as they would apart: `outer`, whose operand at `position` is
// the result of `inner`. The step's operands are inner's, then the others of outer's, all of
// `dtype`. Null if there is no such loop.
Step::Function ChoosePairedStep(Primitive inner, Primitive outer, int position, DType dtype);

// Where a tile's elements lie in a tensor: runs of `length` elements, `stride` apart within a run.
struct Runs {
  int64_t length = 0;  // 0 if the whole tile is one run.
  int64_t stride = 0;
  std::vector<int64_t> starts;
};

// Copies `count` elements into a tile, and may write up to a strip past them.
using GatherFunction = void (*)(const std::byte* source, const Runs& runs, int64_t count,
                                std::byte* tile);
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

// Folds exactly `count` elements into WideDType accumulators, laid out as `runs` with a stride of 0
// or 1.
using FoldFunction = void (*)(const std::byte* tile, int64_t count, const Runs& runs,
                              const Strands& strands, std::byte* sums);

// `dtype` is float32, float64, int32 or int64; for sums and means also bfloat16.
FoldFunction ChooseFold(Primitive reduction, DType dtype, const Runs& runs);

// Sets accumulators to the reduction's identity.
void ResetSums(Primitive reduction, DType dtype, int64_t count, std::byte* sums);

// Converts exactly `count` accumulators to `dtype`, dividing float ones by `divisor` first.
using RoundFunction = void (*)(const std::byte* sums, int64_t count, double divisor,
                               std::byte* out);
RoundFunction ChooseRound(DType dtype);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_H_
