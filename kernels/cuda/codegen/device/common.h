// What every skeleton needs: indices, faults and conversions.
//
// This folder is CUDA C++, in which every function is a device function. A skeleton is the fixed
// part of a kernel. It takes the struct that LaunchWriter prints, and its comment lists the members
// that it reads.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_COMMON_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_COMMON_H_

#include "kernels/common/arithmetic.h"
#include "kernels/core/scalar.h"

namespace fanfold::kernels {

// These use the card's conversion instructions, which round exactly as the portable code does.
#ifdef __CUDA_ARCH__
template <>
inline float Convert<float>(Float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

template <>
inline Float16 Convert<Float16>(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
}
#endif

#if __CUDA_ARCH__ >= 800
template <>
inline BFloat16 Convert<BFloat16>(float value) {
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
}
#endif

namespace cuda {

constexpr uint32_t kBlockThreads = 256;
constexpr uint32_t kWarpThreads = 32;

template <typename T>
using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

// pow for floats. Whole and half exponents up to 4 take a few products, whose rounding errors are
// carried along in `low`. That fails only near underflow and overflow. CUDA's own pow is not
// exact even where the result is a small whole number.
template <typename T>
__forceinline__ T RaiseTo(T x, T y) {
  if (y == 1) return x;
  if (y == 2) return x * x;
  const T halves = std::fabs(2 * y);
  if (halves > 0 && halves <= 8 && halves == std::floor(halves)) {
    T high = x, low = 0;
    if (static_cast<int>(halves) % 2 != 0) {
      high = std::sqrt(x);
      low = std::fma(-high, high, x) / (high + high);
    }
    for (int i = 0; i < (static_cast<int>(halves) - 1) / 2; ++i) {
      const T product = high * x;
      low = std::fma(low, x, std::fma(high, x, -product));
      high = product;
    }
    constexpr auto kLeast = static_cast<T>(sizeof(T) == 4 ? 1e-24 : 1e-270);
    if (std::fabs(x) > kLeast && std::fabs(high) > kLeast && std::fabs(high) < 1 / kLeast) {
      if (y > 0) return high + low;
      const T inverse = 1 / high;
      return inverse + inverse * std::fma(-inverse, low, std::fma(-inverse, high, T{1}));
    }
  }
  return std::pow(x, y);
}

// A thread takes item FirstItem(), and then every GridThreads()-th.
inline uint32_t FirstItem() { return blockIdx.x * kBlockThreads + threadIdx.x; }
inline uint32_t GridThreads() { return gridDim.x * kBlockThreads; }

template <typename Index>
struct Axis {
  // Removes this axis, the innermost that remains, from a flat index, and returns the coordinate
  // along it. A 32-bit index must be below 2^31.
  Index PopCoordinate(Index& flat) const {
    const Index whole = flat;
    if constexpr (sizeof(Index) == 4) {
      flat = (__umulhi(whole, reciprocal) + whole) >> shift;
    } else {
      flat = whole / size;
    }
    return whole - flat * size;
  }

  alignas(8) Index size;
  alignas(8) uint32_t reciprocal;
  uint32_t shift;
};

// This must match FaultRecord in lower.h.
struct FaultRecord {
  uint32_t code;
  unsigned long long bad_index[4];
};

// Each check in a plan has a code, counting down from 2^32 - 1, and a run's record keeps the
// highest code that was raised. So the reported fault does not depend on which thread came first.
struct Faults {
  bool InAnEarlierLaunch() const { return first_code != ~0U && record->code > first_code; }

  // `check` is the check's number within this launch.
  template <Primitive P, typename T>
  T Checked(T a, T b, uint32_t check) const {
    if (InDomain<P>(a, b)) return EvaluateBinary<P>(a, b);
    Raise(check);
    return 0;
  }

  // No atomic is wide enough for a position and an index together. So the index is cut into
  // quarters, and each goes in a word with the same rank above it. Every word then keeps the
  // quarter from the first check and position.
  int64_t CheckedIndex(int64_t index, int64_t size, uint32_t check, uint64_t position) const {
    if (InDomain<Primitive::kCheckIndex>(index, size)) return index;
    Raise(check);
    const uint64_t rank = ~(uint64_t{check} << 41 | position) << 16;
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const uint64_t word = rank | (static_cast<uint64_t>(index) >> 16 * i & 0xFFFF);
      if (record->bad_index[i] < word) atomicMax(&record->bad_index[i], word);
    }
    return 0;
  }

  void Raise(uint32_t check) const {
    if (record->code < first_code - check) atomicMax(&record->code, first_code - check);
  }

  FaultRecord* record;
  uint32_t first_code;
};

}  // namespace cuda
}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_COMMON_H_
