// What each arithmetic primitive does to one element. Constant folding, the CPU's loops and CUDA's
// kernels share this code.

#ifndef FANFOLD_KERNELS_COMMON_ARITHMETIC_H_
#define FANFOLD_KERNELS_COMMON_ARITHMETIC_H_

#include <cmath>
#include <type_traits>
#include <utility>

#include "kernels/core/primitive.h"

namespace fanfold::kernels {

// Converts an integer to unsigned, so that arithmetic on it wraps. A float is unchanged.
template <typename T>
constexpr auto AsUnsigned(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<decltype(+value)>>(value);
  } else {
    return value;
  }
}

template <Primitive P, typename T>
inline T EvaluateUnary(T a) {
  if constexpr (P == Primitive::kNeg) {
    return static_cast<T>(-AsUnsigned(a));
  } else if constexpr (P == Primitive::kSqrt) {
    return std::sqrt(a);
  } else if constexpr (std::is_floating_point_v<T>) {
    return std::fabs(a);
  } else {
    return a > 0 || std::is_unsigned_v<T> ? a : EvaluateUnary<Primitive::kNeg>(a);
  }
}

// Whether an integer primitive is defined on these operands; see FailureOf.
template <Primitive P, typename T>
inline bool InDomain(T a, T b) {
  if constexpr (P == Primitive::kDiv || P == Primitive::kFloorDiv || P == Primitive::kFloorMod) {
    return b != 0;
  } else if constexpr (P == Primitive::kPow) {
    return std::cmp_greater_equal(+b, 0);
  } else if constexpr (P == Primitive::kCheckIndex) {
    return std::cmp_greater_equal(+a, 0) && a < b;
  }
  return true;
}

template <typename T>
inline T TruncatedRemainder(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::fmod(a, b);
  } else {
    return std::cmp_equal(+b, -1) ? 0 : a % b;  // Dividing the lowest integer by -1 would trap.
  }
}

// Whether a remainder's sign differs from its divisor's, so that flooring differs from truncating.
template <typename T>
inline bool FloorIsLower(T remainder, T b) {
  return remainder != 0 && (remainder > 0) != (b > 0);
}

template <typename T>
inline T Divide(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (std::cmp_equal(+b, -1)) return EvaluateUnary<Primitive::kNeg>(a);
  }
  return a / b;
}

// In FloorDivide and FloorModulo, `remainder` is the TruncatedRemainder.
template <typename T>
inline T FloorDivide(T a, T b, T remainder) {
  const T lower = FloorIsLower(remainder, b) ? 1 : 0;
  if constexpr (std::is_integral_v<T>) {
    return Divide(a, b) - lower;
  } else {
    if (b == 0) return a / b;
    // floor(a / b) would be wrong where the quotient rounds up to an integer, as 1 / 0.1 does.
    const T quotient = (a - remainder) / b - lower;
    const T floor = std::floor(quotient);
    return quotient == 0 ? std::copysign(T{0}, a / b)
                         : (quotient - floor > T{0.5} ? floor + 1 : floor);
  }
}

template <typename T>
inline T FloorModulo(T b, T remainder) {
  if constexpr (std::is_floating_point_v<T>) {
    if (remainder == 0) return std::copysign(T{0}, b);
  }
  return FloorIsLower(remainder, b) ? remainder + b : remainder;
}

template <typename T>
inline T Power(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::pow(a, b);
  } else {
    decltype(AsUnsigned(a)) result = 1;
    for (auto square = AsUnsigned(a); b != 0; b /= 2, square *= square) {
      if (b % 2 != 0) result *= square;
    }
    return static_cast<T>(result);
  }
}

// The output function of Steele, Lea and Flood's SplitMix64.
inline uint64_t MixBits(uint64_t z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

// The top 53 bits of that generator's output number `counter`. The seed is mixed first, so that
// nearby seeds give unrelated streams.
inline int64_t RandomBits(uint64_t seed, uint64_t counter) {
  return static_cast<int64_t>(MixBits(MixBits(seed) + (counter + 1) * 0x9E3779B97F4A7C15) >> 11);
}

// Requires InDomain. A comparison gives a bool.
template <Primitive P, typename T>
inline auto EvaluateBinary(T a, T b) {
  using enum Primitive;
  if constexpr (P == kAdd) return static_cast<T>(AsUnsigned(a) + AsUnsigned(b));
  if constexpr (P == kSub) return static_cast<T>(AsUnsigned(a) - AsUnsigned(b));
  if constexpr (P == kMul) return static_cast<T>(AsUnsigned(a) * AsUnsigned(b));
  if constexpr (P == kDiv) return Divide(a, b);
  if constexpr (P == kFloorDiv) return FloorDivide(a, b, TruncatedRemainder(a, b));
  if constexpr (P == kFloorMod) return FloorModulo(b, TruncatedRemainder(a, b));
  if constexpr (P == kPow) return Power(a, b);
  if constexpr (P == kMaximum) return a != a ? a : (a > b ? a : b);  // NOLINT(misc-redundant-*)
  if constexpr (P == kMinimum) return a != a ? a : (a < b ? a : b);  // NOLINT(misc-redundant-*)
  if constexpr (P == kRandom)
    return static_cast<T>(RandomBits(static_cast<int64_t>(a), static_cast<int64_t>(b)));
  if constexpr (P == kCheckIndex) return a;
  if constexpr (P == kLess) return a < b;
  if constexpr (P == kLessEqual) return a <= b;
  if constexpr (P == kEqual) return a == b;
  if constexpr (P == kNotEqual) return a != b;
}

// Calls visit.operator()<P>() for a binary primitive known only at run time.
template <Primitive P = Primitive::kAdd, typename Visitor>
auto VisitBinary(Primitive primitive, Visitor visit) {
  if constexpr (P != Primitive::kNotEqual) {
    if (primitive != P) {
      return VisitBinary<static_cast<Primitive>(static_cast<int>(P) + 1)>(primitive, visit);
    }
  }
  return visit.template operator()<P>();
}

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMMON_ARITHMETIC_H_
