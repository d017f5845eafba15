// The elementwise loops. Simple ones are scalar bodies that the compiler vectorizes for each
// target.

#include <algorithm>

#include "kernels/core/arithmetic.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_steps.cc"
#include <hwy/foreach_target.h>  // Before highway.h.
#include <hwy/highway.h>

#include "kernels/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

template <typename T>
struct Cursor {
  const T* at;
  int64_t advance;
};

template <typename T>
HWY_INLINE Cursor<T> OperandOf(const Step& step, std::byte* const* values, int i) {
  return {reinterpret_cast<const T*>(values[step.operands[i]]), step.advance[i]};
}

// The result may be an operand exactly, which ivdep allows.
template <typename Result, typename Body, typename... T>
HWY_INLINE bool Map(std::byte* result, int64_t count, Prefetch prefetch, Body body,
                    Cursor<T>... in) {
  auto* out = reinterpret_cast<Result*>(result);
  for (const Result* end = out + count; out < end; out += kStrip) {
    prefetch.Next();
#pragma GCC ivdep
    for (int i = 0; i < kStrip; ++i) out[i] = body(in.at[i]...);
    ((in.at += in.advance), ...);
  }
  return true;
}

template <typename From, typename To>
bool CastStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  if constexpr (kIsHalf<From> || kIsHalf<To>) {
    // The vectorizer takes integers, but not structs that hold one.
    using In = std::conditional_t<kIsHalf<From>, uint16_t, From>;
    using Out = std::conditional_t<kIsHalf<To>, uint16_t, To>;
    const auto body = [](In x) -> Out {
      if constexpr (kIsHalf<To>) {
        return Convert<To>(From{x}).bits;
      } else {
        return Convert<To>(From{x});
      }
    };
    return Map<Out>(values[step.result], count, prefetch, body, OperandOf<In>(step, values, 0));
  } else {
    return Map<To>(
        values[step.result], count, prefetch, [](From x) { return Convert<To>(x); },
        OperandOf<From>(step, values, 0));
  }
}

// These targets convert float16 in hardware. Highway's fallback on others is wrong for infinity and
// NaN.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
template <typename From, typename To>
HWY_INLINE bool CastFloat16(const Step& step, std::byte* const* values, int64_t count,
                            Prefetch prefetch) {
  const hn::ScalableTag<float> wide;
  const hn::Rebind<hwy::float16_t, decltype(wide)> narrow;
  Cursor<From> in = OperandOf<From>(step, values, 0);
  auto* out = reinterpret_cast<To*>(values[step.result]);
  for (const To* end = out + count; out < end; out += kStrip, in.at += in.advance) {
    prefetch.Next();
    for (size_t i = 0; i < kStrip; i += hn::Lanes(wide)) {
      if constexpr (std::is_same_v<From, float>) {
        hn::StoreU(hn::DemoteTo(narrow, hn::LoadU(wide, in.at + i)), narrow, out + i);
      } else {
        hn::StoreU(hn::PromoteTo(wide, hn::LoadU(narrow, in.at + i)), wide, out + i);
      }
    }
  }
  return true;
}

template <>
bool CastStep<Float16, float>(const Step& step, std::byte* const* values, int64_t count,
                              Prefetch prefetch) {
  return CastFloat16<hwy::float16_t, float>(step, values, count, prefetch);
}

template <>
bool CastStep<float, Float16>(const Step& step, std::byte* const* values, int64_t count,
                              Prefetch prefetch) {
  return CastFloat16<float, hwy::float16_t>(step, values, count, prefetch);
}
#endif

template <Primitive P, typename T>
bool UnaryStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  return Map<T>(
      values[step.result], count, prefetch, [](T x) { return EvaluateUnary<P>(x); },
      OperandOf<T>(step, values, 0));
}

template <Primitive P, typename T>
bool BinaryStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  const Cursor<T> a = OperandOf<T>(step, values, 0);
  const Cursor<T> b = OperandOf<T>(step, values, 1);
  constexpr bool kLibm =
      P == Primitive::kPow || P == Primitive::kFloorDiv || P == Primitive::kFloorMod;
  if constexpr (kLibm || (std::is_integral_v<T> && !FailureOf(P, DType::kInt64).empty())) {
    // Exactly `count`, since the padding may hold anything. Each operand is read once, since a
    // client may be writing to it.
    auto* out = reinterpret_cast<T*>(values[step.result]);
    for (int64_t i = 0; i < count; ++i) {
      const T x = *static_cast<const volatile T*>(a.at + (a.advance != 0 ? i : 0));
      const T y = *static_cast<const volatile T*>(b.at + (b.advance != 0 ? i : 0));
      if constexpr (std::is_integral_v<T>) {
        if (!InDomain<P>(x, y)) return false;
      }
      out[i] = EvaluateBinary<P>(x, y);
    }
    return true;
  } else {
    using Result = std::conditional_t<IsComparison(P), uint8_t, T>;
    return Map<Result>(
        values[step.result], count, prefetch,
        [](T x, T y) -> Result { return EvaluateBinary<P>(x, y); }, a, b);
  }
}

template <typename T>
bool SelectStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  return Map<T>(
      values[step.result], count, prefetch,
      [](uint8_t mask, T x, T y) { return mask != 0 ? x : y; }, OperandOf<uint8_t>(step, values, 0),
      OperandOf<T>(step, values, 1), OperandOf<T>(step, values, 2));
}

template <Primitive P, typename T>
bool ComparingSelectStep(const Step& step, std::byte* const* values, int64_t count,
                         Prefetch prefetch) {
  return Map<T>(
      values[step.result], count, prefetch,
      [](T a, T b, T x, T y) { return EvaluateBinary<P>(a, b) ? x : y; },
      OperandOf<T>(step, values, 0), OperandOf<T>(step, values, 1), OperandOf<T>(step, values, 2),
      OperandOf<T>(step, values, 3));
}

template <Primitive kInner, Primitive kOuter, int kPosition>
bool PairedStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  const auto body = [](float a, float b, float other) {
    const float inner = EvaluateBinary<kInner>(a, b);
    return kPosition == 0 ? EvaluateBinary<kOuter>(inner, other)
                          : EvaluateBinary<kOuter>(other, inner);
  };
  return Map<float>(values[step.result], count, prefetch, body, OperandOf<float>(step, values, 0),
                    OperandOf<float>(step, values, 1), OperandOf<float>(step, values, 2));
}

// The denominator of a normalization.
bool SqrtAddStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  const auto body = [](float a, float other) {
    return EvaluateBinary<Primitive::kAdd>(EvaluateUnary<Primitive::kSqrt>(a), other);
  };
  return Map<float>(values[step.result], count, prefetch, body, OperandOf<float>(step, values, 0),
                    OperandOf<float>(step, values, 1));
}

template <Primitive P, typename T>
bool MathStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  const hn::CappedTag<T, kStrip> d;
  Cursor<T> in = OperandOf<T>(step, values, 0);
  auto* out = reinterpret_cast<T*>(values[step.result]);
  for (const T* end = out + count; out < end; out += kStrip, in.at += in.advance) {
    prefetch.Next();
    for (size_t i = 0; i < kStrip; i += hn::Lanes(d)) {
      const auto x = hn::LoadU(d, in.at + i);
      if constexpr (P == Primitive::kExp) hn::StoreU(TotalExp(d, x), d, out + i);
      if constexpr (P == Primitive::kLog) hn::StoreU(TotalLog(d, x), d, out + i);
      if constexpr (P == Primitive::kTanh) hn::StoreU(TotalTanh(d, x), d, out + i);
    }
  }
  return true;
}

template <typename T, typename Result>
bool AddNStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  const hn::CappedTag<double, kStrip / 4> d;
  const size_t lanes = hn::Lanes(d);
  auto* out = reinterpret_cast<Result*>(values[step.result]);
  for (int64_t strip = 0; strip * kStrip < count; ++strip, out += kStrip) {
    prefetch.Next();
    alignas(64) double sums[kStrip];
    for (size_t i = 0; i < kStrip; i += 4 * lanes) {
      auto s0 = hn::Zero(d), s1 = s0, s2 = s0, s3 = s0;
      for (int k = 0; k < step.arity; ++k) {
        const T* in = OperandOf<T>(step, values, k).at + strip * step.advance[k] + i;
        s0 = hn::Add(s0, LoadWide(d, in));
        s1 = hn::Add(s1, LoadWide(d, in + lanes));
        s2 = hn::Add(s2, LoadWide(d, in + 2 * lanes));
        s3 = hn::Add(s3, LoadWide(d, in + 3 * lanes));
      }
      hn::Store(s0, d, sums + i);
      hn::Store(s1, d, sums + i + lanes);
      hn::Store(s2, d, sums + i + 2 * lanes);
      hn::Store(s3, d, sums + i + 3 * lanes);
    }
    ConvertAll(sums, kStrip, out);
  }
  return true;
}

template <typename T>
Step::Function ChooseArithmetic(Primitive op, DType result) {
  using enum Primitive;
  if constexpr (std::is_floating_point_v<T>) {
    if (op == kSqrt) return UnaryStep<kSqrt, T>;
    if (op == kExp) return MathStep<kExp, T>;
    if (op == kLog) return MathStep<kLog, T>;
    if (op == kTanh) return MathStep<kTanh, T>;
    if (op == kAddN) {
      return VisitDType(result, []<typename Result>(Result) -> Step::Function {
        if constexpr (!std::is_integral_v<Result>) return AddNStep<T, Result>;
        return nullptr;
      });
    }
  }
  if (op == kNeg) return UnaryStep<kNeg, T>;
  if (op == kAbs) return UnaryStep<kAbs, T>;
  if (op == kSelect) return SelectStep<T>;
  return VisitBinary(op, []<Primitive P>() -> Step::Function { return BinaryStep<P, T>; });
}

Step::Function ChooseStep(Primitive op, DType operand, DType result) {
  return VisitDType(operand, [&]<typename T>(T) -> Step::Function {
    if (op == Primitive::kCast) {
      return VisitDType(result, []<typename To>(To) -> Step::Function { return CastStep<T, To>; });
    }
    if constexpr (!kIsHalf<T>) return ChooseArithmetic<T>(op, result);
    return nullptr;
  });
}

template <Primitive kInner>
Step::Function ChooseOuter(Primitive outer, int position) {
  using enum Primitive;
  if (outer == kAdd) return PairedStep<kInner, kAdd, 0>;
  if (outer == kMul) return PairedStep<kInner, kMul, 0>;
  if (outer == kSub)
    return position == 0 ? PairedStep<kInner, kSub, 0> : PairedStep<kInner, kSub, 1>;
  if (outer == kDiv && position == 0) return PairedStep<kInner, kDiv, 0>;
  if (outer == kMaximum && position == 0) return PairedStep<kInner, kMaximum, 0>;
  return nullptr;
}

Step::Function ChoosePairedStep(Primitive inner, Primitive outer, int position, DType dtype) {
  using enum Primitive;
  if (IsComparison(inner) && outer == kSelect && position == 0 && IsFloat(dtype)) {
    return VisitBinary<kLess>(inner, [&]<Primitive P>() -> Step::Function {
      return dtype == DType::kFloat32 ? ComparingSelectStep<P, float>
                                      : ComparingSelectStep<P, double>;
    });
  }
  if (dtype != DType::kFloat32) return nullptr;
  if (inner == kSqrt && outer == kAdd) return SqrtAddStep;
  if (inner == kAdd) return ChooseOuter<kAdd>(outer, position);
  if (inner == kSub) return ChooseOuter<kSub>(outer, position);
  if (inner == kMul) return ChooseOuter<kMul>(outer, position);
  return inner == kDiv ? ChooseOuter<kDiv>(outer, position) : nullptr;
}

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fanfold::kernels::cpu {

HWY_EXPORT(ChooseStep);
HWY_EXPORT(ChoosePairedStep);

Step::Function ChooseStep(Primitive op, DType operand, DType result) {
  return HWY_DYNAMIC_DISPATCH(ChooseStep)(op, operand, result);
}

Step::Function ChoosePairedStep(Primitive inner, Primitive outer, int position, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(ChoosePairedStep)(inner, outer, position, dtype);
}

}  // namespace fanfold::kernels::cpu
#endif
