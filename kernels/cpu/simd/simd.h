// The inner loops, each over one tile. The Choose functions pick the build for the best instruction
// set that the machine has. No loop's result depends on alignment.

#ifndef FANFOLD_KERNELS_CPU_SIMD_SIMD_H_
#define FANFOLD_KERNELS_CPU_SIMD_SIMD_H_

#include <cstdint>
#include <string>

namespace fanfold::kernels::cpu {

std::string InstructionSet();

inline constexpr int64_t kCacheLine = 64;  // The bytes in a cache line.

// Elementwise loops work in whole strips, so they read and write up to the next multiple of this.
inline constexpr int64_t kStrip = 64;

// Memory that a loop asks for as it goes, for a later tile. Requests spread evenly over a tile's
// loops keep memory busy; in bursts they only stall.
struct Prefetch {
  static constexpr int64_t kMaxBytes = 256;

  void Next() {
    for (uintptr_t part = 0; part < kMaxBytes / kCacheLine; ++part)
      __builtin_prefetch(
          reinterpret_cast<const void*>(address + part * (bytes * kCacheLine / kMaxBytes)));
    address += bytes;
  }

  uintptr_t address = 0;  // It need not be valid.
  uintptr_t bytes = 0;    // For each strip.
};

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_SIMD_H_
