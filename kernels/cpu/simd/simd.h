// What the inner loops have in common. Each loop works on one tile, and no loop's result depends on
// alignment. The Choose functions of this folder return the build of a loop for the best
// instruction set that the machine has.

#ifndef FANFOLD_KERNELS_CPU_SIMD_SIMD_H_
#define FANFOLD_KERNELS_CPU_SIMD_SIMD_H_

#include <cstdint>
#include <string>

namespace fanfold::kernels::cpu {

// The name of the instruction set that the loops use, such as "AVX2" or "AVX-512".
std::string InstructionSet();

inline constexpr int64_t kCacheLine = 64;  // In bytes.

// A strip is this many elements. Elementwise loops work in whole strips, so they read and write up
// to the end of the last one.
inline constexpr int64_t kStrip = 128;

// A cursor through the memory that a loop prefetches for a later tile. Prefetches that are spread
// evenly over a tile's loops keep memory busy, while bursts of them only stall.
struct Prefetch {
  static constexpr int64_t kMaxBytes = 512;

  void Next() {
    for (uintptr_t part = 0; part < kMaxBytes / kCacheLine; ++part)
      __builtin_prefetch(
          reinterpret_cast<const void*>(address + part * (bytes * kCacheLine / kMaxBytes)));
    address += bytes;
  }

  uintptr_t address = 0;  // The address need not be valid.
  uintptr_t bytes = 0;  // How far each call to Next advances. A loop calls it once for each strip.
};

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_SIMD_H_
