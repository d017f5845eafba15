#include "kernels/cpu/simd/steps.h"

#include <algorithm>

#include "kernels/common/arithmetic.h"
#include "kernels/core/scalar.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/steps.cc"
#include <hwy/foreach_target.h>  // Before highway.h.
#include <hwy/highway.h>

#include "kernels/cpu/simd/convert-inl.h"
#include "kernels/cpu/simd/math-inl.h"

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

// The result may lie exactly on an operand, which `ivdep` allows.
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
    // The vectorizer handles integers, but not structs that hold one.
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

template <Primitive P, typename T>
bool UnaryStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  return Map<T>(
      values[step.result], count, prefetch, [](T x) { return EvaluateUnary<P>(x); },
      OperandOf<T>(step, values, 0));
}

template <typename T>
bool MathStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  Cursor<T> in = OperandOf<T>(step, values, 0);
  const T* exponent = OperandOf<T>(step, values, step.arity - 1).at;
  auto* out = reinterpret_cast<T*>(values[step.result]);
  for (const T* end = out + count; out < end; out += kStrip, in.at += in.advance) {
    prefetch.Next();
    step.math(in.at, exponent, kStrip, out);
  }
  return true;
}

template <Primitive P, typename T>
HWY_INLINE bool FloorStep(Cursor<T> a, Cursor<T> b, int64_t count, Prefetch prefetch, T* out) {
  const Tag<T> d;
  for (const T* end = out + count; out < end; out += kStrip, a.at += a.advance, b.at += b.advance) {
    prefetch.Next();
    T remainders[kStrip];
    for (size_t i = 0; i < kStrip; i += hn::Lanes(d))
      hn::StoreU(Remainder(d, hn::LoadU(d, a.at + i), hn::LoadU(d, b.at + i)), d, remainders + i);
#pragma GCC ivdep
    for (int i = 0; i < kStrip; ++i) {
      out[i] = P == Primitive::kFloorDiv ? FloorDivide(a.at[i], b.at[i], remainders[i])
                                         : FloorModulo(b.at[i], remainders[i]);
    }
  }
  return true;
}

template <Primitive P, typename T>
bool BinaryStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  const Cursor<T> a = OperandOf<T>(step, values, 0);
  const Cursor<T> b = OperandOf<T>(step, values, 1);
  if constexpr (std::is_floating_point_v<T> && P == Primitive::kPow) {
    if (b.advance == 0) return MathStep<T>(step, values, count, prefetch);
  }
  if constexpr (std::is_floating_point_v<T> &&
                (P == Primitive::kFloorDiv || P == Primitive::kFloorMod)) {
    return FloorStep<P>(a, b, count, prefetch, reinterpret_cast<T*>(values[step.result]));
  } else if constexpr (P == Primitive::kPow ||
                       (std::is_integral_v<T> && !FailureOf(P, DType::kInt64).empty())) {
    // The loop stops at exactly `count`, since the padding may be outside the domain. It reads each
    // operand once, since a client may be writing to it.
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

template <typename T, typename Result>
bool AddNStep(const Step& step, std::byte* const* values, int64_t count, Prefetch prefetch) {
  const Tag<double> d;
  const size_t lanes = hn::Lanes(d);
  auto* out = reinterpret_cast<Result*>(values[step.result]);
  for (int64_t strip = 0; strip * kStrip < count; ++strip, out += kStrip) {
    prefetch.Next();
    alignas(64) double sums[kStrip];
    for (size_t i = 0; i < kStrip; i += 4 * lanes) {
      auto s0 = hn::Zero(d), s1 = s0, s2 = s0, s3 = s0;
      for (int k = 0; k < step.arity; ++k) {
        const T* in = OperandOf<T>(step, values, k).at + strip * step.advance[k] + i;
        s0 = hn::Add(s0, LoadAs(d, in));
        s1 = hn::Add(s1, LoadAs(d, in + lanes));
        s2 = hn::Add(s2, LoadAs(d, in + 2 * lanes));
        s3 = hn::Add(s3, LoadAs(d, in + 3 * lanes));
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
    if (op == kFloor || IsTranscendental(op)) return MathStep<T>;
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
  return VisitBinary(op, []<Primitive P>() -> Step::Function {
    if constexpr (P != kRandom || std::is_same_v<T, int64_t>) return BinaryStep<P, T>;
    return nullptr;
  });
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

const char* TargetName() {
  return HWY_ARCH_X86 != 0 && HWY_TARGET <= HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET);
}

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fanfold::kernels::cpu {

HWY_EXPORT(ChooseStep);
HWY_EXPORT(TargetName);

std::string InstructionSet() { return HWY_DYNAMIC_DISPATCH(TargetName)(); }

Step::Function ChooseStep(Primitive op, DType operand, DType result) {
  return HWY_DYNAMIC_DISPATCH(ChooseStep)(op, operand, result);
}

}  // namespace fanfold::kernels::cpu
#endif
