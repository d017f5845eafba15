// Vector functions, compiled once for each target.

#if defined(FANFOLD_KERNELS_CPU_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FANFOLD_KERNELS_CPU_MATH_INL_H_
#undef FANFOLD_KERNELS_CPU_MATH_INL_H_
#else
#define FANFOLD_KERNELS_CPU_MATH_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <limits>

#include "kernels/core/scalar.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Highway's is right only between underflow and overflow, and drops NaN.
template <class D>
HWY_INLINE hn::Vec<D> TotalExp(D d, hn::Vec<D> x) {
  using T = hn::TFromD<D>;
  const auto overflows = hn::Gt(x, hn::Set(d, static_cast<T>(sizeof(T) == 4 ? 89 : 710)));
  const auto result =
      hn::IfThenElse(overflows, hn::Set(d, std::numeric_limits<T>::infinity()), hn::Exp(d, x));
  return hn::IfThenElse(hn::IsNaN(x), x, result);
}

// Highway's is right only for finite, positive numbers.
template <class D>
HWY_INLINE hn::Vec<D> TotalLog(D d, hn::Vec<D> x) {
  using Limits = std::numeric_limits<hn::TFromD<D>>;
  const auto infinity = hn::Set(d, Limits::infinity());
  const auto not_positive =
      hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Neg(infinity), hn::Set(d, Limits::quiet_NaN()));
  const auto positive = hn::IfThenElse(hn::Eq(x, infinity), infinity, hn::Log(d, x));
  return hn::IfThenElse(hn::Gt(x, hn::Zero(d)), positive, not_positive);
}

// Highway's clamps with Min, which drops NaN on some targets.
template <class D>
HWY_INLINE hn::Vec<D> TotalTanh(D d, hn::Vec<D> x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(d, x));
}

// Lanes(d) elements, widened to an accumulator's type.
template <class D, typename T>
HWY_INLINE hn::Vec<D> LoadWide(D d, const T* at) {
  if constexpr (std::is_same_v<T, hn::TFromD<D>>) {
    return hn::LoadU(d, at);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>(), &at->bits);
    const auto shifted = hn::ShiftLeft<16>(hn::PromoteTo(hn::Rebind<uint32_t, D>(), bits));
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<float, D>(), shifted));
  } else {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<T, D>(), at));
  }
}

template <class D, typename T>
HWY_INLINE void LoadTwoWide(D d, const T* at, hn::Vec<D>& first, hn::Vec<D>& second) {
  if constexpr (std::is_same_v<T, BFloat16> && hn::MaxLanes(D()) == 4) {
    // Interleaving with zeros is one instruction, where promoting and shifting are two.
    // The calls are unqualified because the scalar target does not declare them.
    const hn::Repartition<uint16_t, hn::Rebind<float, D>> d16;
    const hn::Rebind<float, D> d32;
    const auto bits = hn::LoadU(d16, &at->bits);
    first = hn::PromoteTo(d, hn::BitCast(d32, InterleaveLower(d16, hn::Zero(d16), bits)));
    second = hn::PromoteTo(d, hn::BitCast(d32, InterleaveUpper(d16, hn::Zero(d16), bits)));
  } else {
    first = LoadWide(d, at);
    second = LoadWide(d, at + hn::Lanes(d));
  }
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

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
