// Loads and stores that convert between dtypes, compiled once for each target. Each gives the same
// bits as Convert, except for the payload of a NaN.

#if defined(FANFOLD_KERNELS_CPU_SIMD_CONVERT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FANFOLD_KERNELS_CPU_SIMD_CONVERT_INL_H_
#undef FANFOLD_KERNELS_CPU_SIMD_CONVERT_INL_H_
#else
#define FANFOLD_KERNELS_CPU_SIMD_CONVERT_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/core/scalar.h"
#include "kernels/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// FullTag's vectors are as wide as the target's. Tag's are at most 256 bits, for short runs, on
// which wider ones would waste lanes.
template <typename T>
using FullTag = hn::CappedTag<T, 64 / sizeof(T)>;
template <typename T>
using Tag = hn::CappedTag<T, 32 / sizeof(T)>;

// Whether the target has F16C. Without it, Highway's float16 conversions are wrong for infinity and
// NaN.
inline constexpr bool kHasFloat16 = HWY_ARCH_X86 != 0 && HWY_TARGET <= HWY_AVX2;

// Highway does not declare some functions for the scalar target. Calls to those are written without
// `hn::`, in branches that this flag discards.
inline constexpr bool kHasVectors = HWY_TARGET != HWY_SCALAR;

// A mask of the first `count` lanes. `count` may be negative, or exceed the number of lanes.
template <class D>
HWY_INLINE hn::Mask<D> FirstLanes(D d, int64_t count) {
  return hn::FirstN(d, std::clamp<int64_t>(count, 0, hn::MaxLanes(d)));
}

template <typename From, typename To>
HWY_INLINE void ConvertAll(const From* HWY_RESTRICT in, int64_t count, To* HWY_RESTRICT out) {
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (kIsHalf<To>) {
      out[i].bits = Convert<To>(in[i]).bits;
    } else {
      out[i] = Convert<To>(in[i]);
    }
  }
}

// Loads Lanes(d) elements and widens them. A bool becomes a mask.
template <class D, typename From>
HWY_INLINE hn::Vec<D> LoadAs(D d, const From* at) {
  using T = hn::TFromD<D>;
  const hn::Rebind<int32_t, D> d32;
  if constexpr (std::is_same_v<From, T>) {
    return hn::LoadU(d, at);
  } else if constexpr (sizeof(T) == 8 && sizeof(From) == 4) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<From, D>(), at));
  } else if constexpr (std::is_same_v<From, uint8_t>) {
    const auto numbers = hn::PromoteTo(d32, hn::LoadU(hn::Rebind<uint8_t, D>(), at));
    const auto mask = hn::VecFromMask(d32, hn::Gt(numbers, hn::Zero(d32)));
    if constexpr (sizeof(T) == 4) {
      return hn::BitCast(d, mask);
    } else {
      return hn::BitCast(d, hn::PromoteTo(hn::Rebind<int64_t, D>(), mask));
    }
  } else if constexpr (sizeof(T) == 8) {
    return hn::PromoteTo(d, LoadAs(hn::Rebind<float, D>(), at));
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>(), &at->bits);
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(d32, bits)));
  } else if constexpr (kHasFloat16) {
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(at);
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::float16_t, D>(), halves));
  } else {
    T lanes[hn::MaxLanes(D())];
    ConvertAll(at, hn::MaxLanes(d), lanes);
    return hn::LoadU(d, lanes);
  }
}

template <class D, typename From>
HWY_INLINE void LoadTwoAs(D d, const From* at, hn::Vec<D>& first, hn::Vec<D>& second) {
  if constexpr (std::is_same_v<From, BFloat16> && hn::MaxLanes(D()) == 4) {
    // Interleaving with zeros is one instruction, where promoting and shifting are two.
    const hn::Repartition<uint16_t, hn::Rebind<float, D>> d16;
    const hn::Rebind<float, D> d32;
    const auto bits = hn::LoadU(d16, &at->bits);
    first = hn::PromoteTo(d, hn::BitCast(d32, InterleaveLower(d16, hn::Zero(d16), bits)));
    second = hn::PromoteTo(d, hn::BitCast(d32, InterleaveUpper(d16, hn::Zero(d16), bits)));
  } else {
    first = LoadAs(d, at);
    second = LoadAs(d, at + hn::Lanes(d));
  }
}

// Returns the lower (0) or upper (1) half of a full float32 vector as float64. A float64 vector is
// returned whole.
template <class D>
HWY_INLINE hn::Vec<FullTag<double>> WidePart(D /*d*/, hn::Vec<D> v, [[maybe_unused]] int part) {
  if constexpr (sizeof(hn::TFromD<D>) == 8) {
    return v;
  } else if constexpr (kHasVectors) {
    const hn::Half<D> half;
    return hn::PromoteTo(FullTag<double>(), part == 0 ? LowerHalf(half, v) : UpperHalf(half, v));
  } else {
    return hn::PromoteTo(FullTag<double>(), v);
  }
}

template <bool kStream, class D>
HWY_INLINE void StoreVector(hn::Vec<D> v, D d, void* at) {
  auto* out = static_cast<hn::TFromD<D>*>(at);
  // Highway streams 16 bytes even for a smaller vector.
  kStream && sizeof(*out) * hn::MaxLanes(d) >= 16 ? hn::Stream(v, d, out) : hn::StoreU(v, d, out);
}

// Rounds as BFloat16::From does, and leaves the result in the upper half of each lane. NaNs are
// rare, so a separate branch corrects them.
template <class D, size_t N>
HWY_INLINE void RoundForBFloat16(D d, const hn::Vec<D> (&in)[N], hn::Vec<D> (&out)[N]) {
  const hn::RebindToUnsigned<D> du;
  auto total = in[0];
  for (size_t k = 0; k < N; ++k) {
    const auto bits = hn::BitCast(du, in[k]);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
    out[k] = hn::BitCast(d, hn::Add(hn::Add(bits, hn::Set(du, 0x7FFF)), odd));
    if (k > 0) total = hn::Add(total, in[k]);
  }
  if (HWY_LIKELY(hn::AllFalse(d, hn::IsNaN(total)))) return;
  const auto quiet = hn::BitCast(d, hn::Set(du, 0x400000));
  for (size_t k = 0; k < N; ++k)
    out[k] = hn::IfThenElse(hn::IsNaN(in[k]), hn::Or(in[k], quiet), out[k]);
}

// Narrows and stores an even number of vectors. A mask becomes a bool. kStream is only a hint, and
// requires that `at` be aligned to a vector.
template <bool kStream, class D, size_t N, typename To>
HWY_INLINE void StoreAs(D d, const hn::Vec<D> (&in)[N], To* at) {
  using T = hn::TFromD<D>;
  constexpr int64_t kLanes = hn::MaxLanes(D());
  constexpr bool kHalves = kHasVectors && 2 * sizeof(To) == sizeof(T);
  if constexpr (std::is_same_v<To, T>) {
    for (size_t k = 0; k < N; ++k) StoreVector<kStream>(in[k], d, at + k * kLanes);
  } else if constexpr (kHalves && std::is_same_v<To, BFloat16>) {
    const hn::Repartition<uint16_t, D> d16;
    hn::Vec<D> out[N];
    RoundForBFloat16(d, in, out);
    for (size_t k = 0; k < N; k += 2) {
      StoreVector<kStream>(ConcatOdd(d16, hn::BitCast(d16, out[k + 1]), hn::BitCast(d16, out[k])),
                           d16, at + k * kLanes);
    }
  } else if constexpr (kHalves && (kHasFloat16 || !kIsHalf<To>)) {
    const hn::Rebind<std::conditional_t<kIsHalf<To>, hwy::float16_t, float>, D> narrow;
    const hn::Repartition<uint32_t, decltype(narrow)> words;
    for (size_t k = 0; k < N; ++k)
      StoreVector<kStream>(hn::BitCast(words, hn::DemoteTo(narrow, in[k])), words, at + k * kLanes);
  } else {
    alignas(kCacheLine) T lanes[N * kLanes];
    for (size_t k = 0; k < N; ++k) hn::Store(in[k], d, lanes + k * kLanes);
    if constexpr (std::is_same_v<To, uint8_t>) {
      for (size_t i = 0; i < N * kLanes; ++i)
        at[i] = std::bit_cast<hwy::MakeUnsigned<T>>(lanes[i]) & 1;
    } else {
      ConvertAll(lanes, N * kLanes, at);
    }
  }
}

// Streams only whole cache lines, since the processor would read a partial one from memory anyway.
HWY_INLINE void StreamLines(const std::byte* source, int64_t bytes, std::byte* destination,
                            Prefetch prefetch) {
  const Tag<uint32_t> d;
  int64_t at = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(destination) % kCacheLine);
  if (at > 0) std::memcpy(destination, source, at);
  for (; at + kCacheLine <= bytes; at += kCacheLine) {
    if (prefetch.bytes != 0) prefetch.Next();
    for (size_t i = 0; i < kCacheLine; i += 4 * hn::Lanes(d))
      StoreVector<true>(hn::LoadU(d, reinterpret_cast<const uint32_t*>(source + at + i)), d,
                        destination + at + i);
  }
  if (at < bytes) std::memcpy(destination + at, source + at, bytes - at);
}

HWY_NOINLINE inline void CopyOut(const std::byte* source, int64_t bytes, std::byte* destination,
                                 bool stream) {
  if (stream) return StreamLines(source, bytes, destination, {});
  std::memcpy(destination, source, bytes);
}

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
