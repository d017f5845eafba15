// The loops that move elements between tensors and tiles.

#ifndef FANFOLD_KERNELS_CPU_SIMD_MOVES_H_
#define FANFOLD_KERNELS_CPU_SIMD_MOVES_H_

#include <cstddef>
#include <cstdint>

#include "fanfold/dtype.h"
#include "kernels/cpu/simd/simd.h"
#include "kernels/cpu/simd/tile_layout.h"

namespace fanfold::kernels::cpu {

// Copies `count` elements into a tile, and may write up to a strip past them. It reads at most
// `available` bytes from `source`.
using GatherFunction = void (*)(const std::byte* source, int64_t available,
                                const GatherLayout& layout, int64_t count, std::byte* tile);
GatherFunction ChooseGather(int64_t element_bytes);

// The reverse of a gather. It writes exactly `count` elements.
using ScatterFunction = void (*)(const std::byte* tile, int64_t count, const GatherLayout& layout,
                                 std::byte* destination);
ScatterFunction ChooseScatter(int64_t element_bytes);

// Adds exactly `count` elements of `dtype` to as many accumulators of its WideDType, or replaces
// them.
using AddRowFunction = void (*)(const std::byte* row, int64_t count, bool replace, std::byte* sums);
AddRowFunction ChooseAddRow(DType dtype);

// A streaming copy, which uses non-temporal stores to bypass the caches. Call FinishStreaming
// before another thread reads the result. `prefetch` advances once for each cache line.
using StreamFunction = void (*)(const std::byte* source, int64_t bytes, std::byte* destination,
                                Prefetch prefetch);
StreamFunction ChooseStream();
void FinishStreaming();

// Converts exactly `count` accumulators to `dtype`, dividing float ones by `divisor` first.
using RoundFunction = void (*)(const std::byte* sums, int64_t count, double divisor,
                               std::byte* out);
RoundFunction ChooseRound(DType dtype);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_MOVES_H_
