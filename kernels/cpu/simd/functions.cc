#include "kernels/cpu/simd/functions.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/functions.cc"
#include <hwy/foreach_target.h>  // Before highway.h.
#include <hwy/highway.h>

#include "kernels/cpu/simd/convert-inl.h"
#include "kernels/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

// Returns `fast` where `valid`, and elsewhere what libm's `function` gives for x.
template <class D, typename Function>
HWY_INLINE hn::Vec<D> OrLibm(D d, hn::Mask<D> valid, hn::Vec<D> fast, hn::Vec<D> x,
                             Function function) {
  if (HWY_LIKELY(hn::AllTrue(d, valid))) return fast;
  hn::TFromD<D> lanes[hn::MaxLanes(D())];
  hn::StoreU(x, d, lanes);
  for (auto& lane : lanes) lane = function(lane);
  return hn::IfThenElse(valid, fast, hn::LoadU(d, lanes));
}

template <class D, typename Function>
HWY_INLINE hn::Vec<D> Libm(D d, hn::Vec<D> x, Function function) {
  return OrLibm(d, hn::FirstN(d, 0), x, x, function);
}

// The polynomials are minimax fits: of erf(x) / x - 1 in x^2 up to 0.92, and of
// log(1 - erf(x)) / x + 1 from there to 4, where erf has rounded to 1.
template <class D>
HWY_INLINE hn::Vec<D> Erf(D d, hn::Vec<D> x) {
  if constexpr (kHasFastMath<D>) {
    const auto a = AtMost(d, hn::Abs(x), 4);
    const auto near = Polynomial(d, hn::Mul(a, a), -0.000599940657F, 0.00499483058F, -0.0267677195F,
                                 0.112818457F, -0.376124978F, 0.128379151F);
    const auto far = Polynomial(d, a, -1.12312655e-05F, 0.000322803477F, -0.00364245754F,
                                0.0237620603F, -0.106236875F, -0.635151327F, -0.12864849F);
    const ExpParts<D> rest(d, hn::MulSub(far, a, a));
    const auto scale = rest.Scale(d);
    return hn::CopySignToAbs(
        hn::IfThenElse(hn::Gt(a, hn::Set(d, 0.92F)),
                       hn::NegMulAdd(scale, rest.fraction, hn::Sub(hn::Set(d, 1), scale)),
                       hn::MulAdd(near, a, a)),
        x);
  } else {
    return Libm(d, x, [](auto lane) { return std::erf(lane); });
  }
}

// The second term gives back what rounding y = 1 + x has lost.
template <class D>
HWY_INLINE hn::Vec<D> LogOnePlus(D d, hn::Vec<D> x) {
  const auto one = hn::Set(d, 1), y = hn::Add(x, one), log = FullRangeLog(d, y);
  const auto lost = hn::Div(hn::Sub(x, hn::Sub(y, one)), y);
  return hn::IfThenElse(hn::Eq(y, one), x,
                        hn::IfThenElse(hn::IsFinite(log), hn::Add(log, lost), log));
}

// Highway's Expm1 is right only below overflow, and loses NaN. From 40 on, the 1 rounds away.
template <class D>
HWY_INLINE hn::Vec<D> ExpMinusOne(D d, hn::Vec<D> x) {
  const auto small = hn::Lt(x, hn::Set(d, 40));
  const auto result = hn::Expm1(d, hn::IfThenElseZero(small, x));
  return hn::AllTrue(d, small) ? result : hn::IfThenElse(small, result, FullRangeExp(d, x));
}

// Highway's reduction of the angle loses digits near a zero of the function, the more so for large
// angles, and without a fused multiply-add. Those cases go to libm.
template <Primitive P, class D>
HWY_INLINE hn::Vec<D> SinOrCos(D d, hn::Vec<D> x) {
  const auto exact = [](auto lane) {
    return P == Primitive::kSin ? std::sin(lane) : std::cos(lane);
  };
  if (HWY_NATIVE_FMA == 0) return Libm(d, x, exact);
  const auto in_range = hn::Lt(hn::Abs(x), hn::Set(d, 30'000));
  const auto angle = hn::IfThenElseZero(in_range, x);
  const auto y = P == Primitive::kSin ? hn::Sin(d, angle) : hn::Cos(d, angle);
  const auto sound = hn::Ge(hn::Abs(y), hn::Mul(hn::Abs(x), hn::Set(d, 0x1p-22F)));
  return OrLibm(d, hn::And(in_range, sound), y, x, exact);
}

template <typename T, typename Function>
HWY_INLINE void MapVectors(const void* x, int64_t count, void* out, Function function) {
  const FullTag<T> d;
  for (int64_t i = 0; i < count; i += hn::Lanes(d))
    hn::StoreU(function(hn::LoadU(d, static_cast<const T*>(x) + i)), d, static_cast<T*>(out) + i);
}

template <Primitive P, typename T>
void ApplyFunction(const void* x, const void* /*exponent*/, int64_t count, void* out) {
  MapVectors<T>(x, count, out, [](auto v) HWY_ATTR {
    using enum Primitive;
    const FullTag<T> d;
    if constexpr (P == kFloor) return hn::CopySignToAbs(hn::Abs(hn::Floor(v)), v);
    if constexpr (P == kExp) return FullRangeExp(d, v);
    if constexpr (P == kLog) return FullRangeLog(d, v);
    if constexpr (P == kTanh) return FullRangeTanh(d, v);
    if constexpr (P == kErf) return Erf(d, v);
    if constexpr (P == kLog1p) return LogOnePlus(d, v);
    if constexpr (P == kExpm1) return ExpMinusOne(d, v);
    if constexpr (P == kSin || P == kCos) return SinOrCos<P>(d, v);
  });
}

// Returns x^(kHalves / 2), or its reciprocal. Each product's rounding error is carried along in
// `low`, so the result is as close as libm's. That fails only near underflow and overflow.
template <int kHalves, bool kNegative, class D>
HWY_INLINE hn::Vec<D> SmallPower(D d, hn::Vec<D> x) {
  using T = hn::TFromD<D>;
  using Limits = std::numeric_limits<T>;
  auto high = x, low = hn::Zero(d);
  if constexpr (kHalves % 2 != 0) {
    high = hn::Sqrt(x);
    low = hn::Div(hn::NegMulAdd(high, high, x), hn::Add(high, high));
  }
  for (int i = 0; i < (kHalves - 1) / 2; ++i) {
    const auto product = hn::Mul(high, x);
    low = hn::MulAdd(low, x, hn::MulSub(high, x, product));
    high = product;
  }
  const auto size = hn::Abs(high);
  constexpr T kLeast = Limits::min() / Limits::epsilon() / Limits::epsilon();
  auto valid = hn::And(hn::Gt(size, hn::Set(d, kLeast)), hn::Lt(size, hn::Set(d, 1 / kLeast)));
  if constexpr (kHalves == 1) valid = hn::And(valid, hn::Gt(x, hn::Set(d, kLeast)));
  if constexpr (kNegative) {
    const auto inverse = hn::Div(hn::Set(d, 1), high);
    low =
        hn::Mul(inverse, hn::NegMulAdd(inverse, low, hn::NegMulAdd(inverse, high, hn::Set(d, 1))));
    high = inverse;
  }
  const auto sum = hn::Add(high, low);
  if (HWY_LIKELY(hn::AllTrue(d, valid))) return sum;
  // Zeros are common, as after a relu, and `high` is exact for them up to the sign of a root.
  const auto zero = hn::Eq(x, hn::Zero(d));
  return OrLibm(d, hn::Or(valid, zero),
                hn::IfThenElse(zero, kHalves % 2 != 0 ? hn::Abs(high) : high, sum), x,
                [](T lane) { return std::pow(lane, T{kNegative ? -kHalves : kHalves} / 2); });
}

// As SmallPower, with no branch, so that the assembler can follow it.
template <class D>
HWY_INLINE hn::Vec<D> Cube(D /*d*/, hn::Vec<D> x) {
  const auto square = hn::Mul(x, x), rough = hn::Mul(square, x);
  return hn::IfThenElse(hn::IsFinite(rough),
                        hn::MulAdd(square, x, hn::Mul(hn::MulSub(x, x, square), x)), rough);
}

template <typename T, int kHalves = 8>
bool TrySmallPower(const void* x, T exponent, int64_t count, void* out) {
  if constexpr (HWY_NATIVE_FMA == 0 || kHalves == 0) {
    return false;
  } else if (2 * exponent == kHalves) {
    MapVectors<T>(x, count, out,
                  [](auto v) HWY_ATTR { return SmallPower<kHalves, false>(FullTag<T>(), v); });
  } else if (2 * exponent == -kHalves) {
    MapVectors<T>(x, count, out,
                  [](auto v) HWY_ATTR { return SmallPower<kHalves, true>(FullTag<T>(), v); });
  } else {
    return TrySmallPower<T, kHalves - 1>(x, exponent, count, out);
  }
  return true;
}

template <typename T>
void ApplyPower(const void* x, const void* exponent, int64_t count, void* out) {
  const FullTag<T> d;
  const T y = *static_cast<const T*>(exponent);
  const auto map = [&](auto function) HWY_ATTR { MapVectors<T>(x, count, out, function); };
  if (y == 2) return map([](auto v) HWY_ATTR { return hn::Mul(v, v); });
  if (y == 3 && HWY_NATIVE_FMA != 0) return map([&](auto v) HWY_ATTR { return Cube(d, v); });
  if (y == 1) return map([](auto v) HWY_ATTR { return v; });
  if (y == 0) return map([&](auto /*v*/) HWY_ATTR { return hn::Set(d, 1); });
  if (y == -1) return map([&](auto v) HWY_ATTR { return hn::Div(hn::Set(d, 1), v); });
  if (y == T{0.5}) {
    // Unlike sqrt, pow gives +0 for -0, and +inf for -inf.
    return map([&](auto v) HWY_ATTR {
      return hn::Sqrt(hn::IfThenElse(hn::IsInf(v), hn::Abs(v), hn::Add(v, hn::Zero(d))));
    });
  }
  if (TrySmallPower(x, y, count, out)) return;
  for (int64_t i = 0; i < count; ++i)
    static_cast<T*>(out)[i] = std::pow(static_cast<const T*>(x)[i], y);
}

template <typename T>
MathFunction ChooseFunctionOf(Primitive op) {
  using enum Primitive;
  if (op == kFloor) return ApplyFunction<kFloor, T>;
  if (op == kExp) return ApplyFunction<kExp, T>;
  if (op == kLog) return ApplyFunction<kLog, T>;
  if (op == kTanh) return ApplyFunction<kTanh, T>;
  if (op == kErf) return ApplyFunction<kErf, T>;
  if (op == kLog1p) return ApplyFunction<kLog1p, T>;
  if (op == kExpm1) return ApplyFunction<kExpm1, T>;
  if (op == kSin) return ApplyFunction<kSin, T>;
  if (op == kCos) return ApplyFunction<kCos, T>;
  return op == kPow ? ApplyPower<T> : nullptr;
}

MathFunction ChooseFunction(Primitive op, DType dtype) {
  if (dtype == DType::kFloat32) return ChooseFunctionOf<float>(op);
  return dtype == DType::kFloat64 ? ChooseFunctionOf<double>(op) : nullptr;
}

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fanfold::kernels::cpu {

HWY_EXPORT(ChooseFunction);

MathFunction ChooseFunction(Primitive op, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(ChooseFunction)(op, dtype);
}

}  // namespace fanfold::kernels::cpu
#endif
