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
#include "kernels/cpu/simd/exp_constants.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Replaces NaN with 0. Highway's Exp and Tanh convert to an integer, which on the scalar target is
// undefined for NaN.
template <class V>
HWY_INLINE V WithoutNaN(V x) {
  return hn::IfThenZeroElse(hn::IsNaN(x), x);
}

// Evaluates a polynomial. The coefficient of the highest power comes first.
template <class D, typename... Rest>
HWY_INLINE hn::Vec<D> Polynomial(D d, hn::Vec<D> x, float first, Rest... rest) {
  auto sum = hn::Set(d, first);
  ((sum = hn::MulAdd(sum, x, hn::Set(d, rest))), ...);
  return sum;
}

// Whether a vector type has the float32 functions below, which need a fused multiply-add. They take
// about half as long as Highway's.
template <class D>
inline constexpr bool kHasFastMath = HWY_NATIVE_FMA != 0 && sizeof(hn::TFromD<D>) == 4;

// Splits exp(x) into 2^n (1 + fraction). Requires |x| < 2^21.
template <class D>
struct ExpParts {
  HWY_INLINE ExpParts(D d, hn::Vec<D> x) {
    constexpr ExpConstants c = kExpConstants;
    biased = hn::MulAdd(x, hn::Set(d, c.log2_e), hn::Set(d, c.rounder));
    n = hn::Sub(biased, hn::Set(d, c.rounder));
    const auto r =
        hn::MulAdd(n, hn::Set(d, c.minus_ln2_low), hn::NegMulAdd(n, hn::Set(d, c.ln2_high), x));
    const auto& s = c.series;
    fraction = hn::MulAdd(hn::Mul(r, r), Polynomial(d, r, s[0], s[1], s[2], s[3], s[4]), r);
  }

  // Returns 2^n, which must be a normal number.
  HWY_INLINE hn::Vec<D> Scale(D d) const {
    return hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>(), biased)));
  }

  hn::Vec<D> biased, n, fraction;
};

// Limits x from above, and keeps a NaN.
template <class D>
HWY_INLINE hn::Vec<D> AtMost(D d, hn::Vec<D> x, float limit) {
  return hn::IfThenElse(hn::Gt(x, hn::Set(d, limit)), hn::Set(d, limit), x);
}

// Highway's Exp is right only between underflow and overflow, and loses NaN.
template <class D>
HWY_INLINE hn::Vec<D> FullRangeExp(D d, hn::Vec<D> x) {
  using T = hn::TFromD<D>;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (sizeof(T) == 4) {
    // Min and Max return their second operand if it is NaN. scalef overflows and underflows
    // rightly.
    const ExpParts<D> parts(d, hn::Min(hn::Set(d, kExpConstants.highest),
                                       hn::Max(hn::Set(d, kExpConstants.lowest), x)));
    return {_mm512_scalef_ps(hn::Add(parts.fraction, hn::Set(d, 1)).raw, parts.n.raw)};
  }
#endif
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

// tanh |x| is t / (t + 2), for t = exp(2|x|) - 1. Highway's Tanh clamps with Min, which loses NaN
// on some targets.
template <class D>
HWY_INLINE hn::Vec<D> FullRangeTanh(D d, hn::Vec<D> x) {
  if constexpr (kHasFastMath<D>) {
    const ExpParts<D> parts(d, AtMost(d, hn::Abs(hn::Add(x, x)), kExpConstants.highest_for_tanh));
    const auto scale = parts.Scale(d);
    const auto t = hn::MulAdd(scale, parts.fraction, hn::Sub(scale, hn::Set(d, 1)));
    return hn::CopySignToAbs(hn::Div(t, hn::Add(t, hn::Set(d, 2))), x);
  } else {
    return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(d, WithoutNaN(x)));
  }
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
                hwy::IsFloat<hn::TFromD<D>>()) {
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
template <class D>
class FmaAdder {
 public:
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
