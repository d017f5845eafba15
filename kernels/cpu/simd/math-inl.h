// Vector math, compiled once for each target.

#if defined(FANFOLD_KERNELS_CPU_SIMD_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FANFOLD_KERNELS_CPU_SIMD_MATH_INL_H_
#undef FANFOLD_KERNELS_CPU_SIMD_MATH_INL_H_
#else
#define FANFOLD_KERNELS_CPU_SIMD_MATH_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <cmath>
#include <limits>

#include "kernels/core/primitive.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Replaces NaN with 0. Highway's Exp and Tanh convert to an integer, which on the scalar target is
// undefined for NaN.
template <class V>
HWY_INLINE V WithoutNaN(V x) {
  return hn::IfThenZeroElse(hn::IsNaN(x), x);
}

// Highway's Exp is right only between underflow and overflow, and loses NaN.
template <class D>
HWY_INLINE hn::Vec<D> FullRangeExp(D d, hn::Vec<D> x) {
  using T = hn::TFromD<D>;
  const auto overflows = hn::Gt(x, hn::Set(d, static_cast<T>(sizeof(T) == 4 ? 89 : 710)));
  const auto result = hn::IfThenElse(overflows, hn::Set(d, std::numeric_limits<T>::infinity()),
                                     hn::Exp(d, WithoutNaN(x)));
  return hn::IfThenElse(hn::IsNaN(x), x, result);
}

// Highway's Log is right only for finite, positive numbers.
template <class D>
HWY_INLINE hn::Vec<D> FullRangeLog(D d, hn::Vec<D> x) {
  using Limits = std::numeric_limits<hn::TFromD<D>>;
  const auto infinity = hn::Set(d, Limits::infinity());
  const auto not_positive =
      hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Neg(infinity), hn::Set(d, Limits::quiet_NaN()));
  const auto positive = hn::IfThenElse(hn::Eq(x, infinity), infinity, hn::Log(d, x));
  return hn::IfThenElse(hn::Gt(x, hn::Zero(d)), positive, not_positive);
}

// Highway's Tanh clamps with Min, which loses NaN on some targets.
template <class D>
HWY_INLINE hn::Vec<D> FullRangeTanh(D d, hn::Vec<D> x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(d, WithoutNaN(x)));
}

// Computes std::fmod on each lane. Below 2^22 in float32, or 2^51 in float64, the rounded quotient
// is right or one too large, and a fused multiply-add then gives the remainder exactly. Other cases
// go to libm.
template <class D>
HWY_INLINE hn::Vec<D> Remainder(D d, hn::Vec<D> a, hn::Vec<D> b) {
  using T = hn::TFromD<D>;
  const auto quotient = hn::Floor(hn::Abs(hn::Div(a, b)));
  const auto small = hn::Lt(quotient, hn::Set(d, sizeof(T) == 4 ? 0x1p22 : 0x1p51));
  if (HWY_NATIVE_FMA != 0 && hn::AllTrue(d, hn::And(small, hn::IsFinite(b)))) {
    const auto rest = hn::NegMulAdd(quotient, hn::Abs(b), hn::Abs(a));
    return hn::CopySignToAbs(
        hn::Add(rest, hn::IfThenElseZero(hn::Lt(rest, hn::Zero(d)), hn::Abs(b))), a);
  }
  T x[hn::MaxLanes(D())], y[hn::MaxLanes(D())];
  hn::StoreU(a, d, x);
  hn::StoreU(b, d, y);
  for (size_t i = 0; i < hn::Lanes(d); ++i) x[i] = std::fmod(x[i], y[i]);
  return hn::LoadU(d, x);
}

// Computes EvaluateBinary on each lane. A comparison gives a mask.
template <Primitive P, class D>
HWY_INLINE hn::Vec<D> Evaluate(D d, hn::Vec<D> a, hn::Vec<D> b) {
  using enum Primitive;
  if constexpr (P == kAdd) return hn::Add(a, b);
  if constexpr (P == kSub) return hn::Sub(a, b);
  if constexpr (P == kMul) return hn::Mul(a, b);
  if constexpr (P == kDiv) return hn::Div(a, b);
  if constexpr (P == kLess) return hn::VecFromMask(d, hn::Lt(a, b));
  if constexpr (P == kLessEqual) return hn::VecFromMask(d, hn::Le(a, b));
  if constexpr (P == kEqual) return hn::VecFromMask(d, hn::Eq(a, b));
  if constexpr (P == kNotEqual) return hn::VecFromMask(d, hn::Not(hn::Eq(a, b)));
  if constexpr ((P == kMaximum || P == kMinimum) && HWY_ARCH_X86 != 0 && HWY_TARGET != HWY_SCALAR &&
                HWY_TARGET != HWY_EMU128 && hwy::IsFloat<hn::TFromD<D>>()) {
    // The x86 max and min instructions return b on a tie or a NaN.
    return hn::IfThenElse(hn::IsNaN(a), a, P == kMaximum ? hn::Max(a, b) : hn::Min(a, b));
  } else if constexpr (P == kMaximum || P == kMinimum) {
    auto first = P == kMaximum ? hn::Gt(a, b) : hn::Lt(a, b);
    if constexpr (hwy::IsFloat<hn::TFromD<D>>()) first = hn::Or(first, hn::IsNaN(a));
    return hn::IfThenElse(first, a, b);
  }
}

// Adds float64 vectors as x * 1 + sum. That has the bits of x + sum, and leaves the processor's
// adders free for the conversions, which run on them.
class FmaAdder {
 public:
  using D = hn::CappedTag<double, 4>;

  HWY_INLINE FmaAdder() : one_(hn::Set(D(), kOne)) {}

  HWY_INLINE hn::Vec<D> operator()(hn::Vec<D> sum, hn::Vec<D> x) const {
    return HWY_NATIVE_FMA != 0 ? hn::MulAdd(x, one_, sum) : hn::Add(sum, x);
  }

 private:
  static inline const volatile double kOne = 1;  // Volatile, so that the product is kept.
  const hn::Vec<D> one_;
};

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
