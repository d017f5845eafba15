// The C++ type of each dtype, and conversions between them.

#ifndef FANFOLD_KERNELS_CORE_SCALAR_H_
#define FANFOLD_KERNELS_CORE_SCALAR_H_

#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/float16.h"
#include "fanfold/dtype.h"

namespace fanfold::kernels {

using base::BFloat16;
using base::Float16;

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

constexpr bool IsHalf(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

// The dtype of intermediates.
constexpr DType ComputeDType(DType dtype) { return IsHalf(dtype) ? DType::kFloat32 : dtype; }

// The dtype that reductions accumulate in.
constexpr DType WideDType(DType dtype) { return IsFloat(dtype) ? DType::kFloat64 : DType::kInt64; }

// Calls visit(T{}) with the dtype's type. A bool is a uint8_t that holds 0 or 1.
template <typename Visitor>
constexpr auto VisitDType(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat64:
      return visit(double{});
    case DType::kFloat16:
      return visit(Float16{});
    case DType::kBFloat16:
      return visit(BFloat16{});
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kInt64:
      return visit(int64_t{});
    case DType::kUInt8:
    case DType::kBool:
      break;
  }
  return visit(uint8_t{});
}

// Converts one element. Floats round to nearest even, and integers wrap. A float becomes an integer
// by truncating and saturating, and NaN becomes 0.
template <typename To, typename From>
inline To Convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kIsHalf<From>) {
    return Convert<To>(value.ToFloat());
  } else if constexpr (kIsHalf<To> && std::is_same_v<From, int64_t>) {
    // Bits that a double would round away are kept as one sticky bit, so that only To rounds.
    const bool exact = value > -(int64_t{1} << 53) && value < int64_t{1} << 53;
    const int64_t sticky = (value & ~0x7FF) | ((value & 0x7FF) != 0 ? 0x800 : 0);
    return To::From(static_cast<double>(exact ? value : sticky));
  } else if constexpr (kIsHalf<To>) {
    return To::From(static_cast<std::conditional_t<std::is_same_v<From, int32_t>, double,
                                                   decltype(value + 0.0F)>>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    const bool over = value >= static_cast<From>(Limits::max());
    const From low = static_cast<From>(Limits::min());
    const From safe = over || value != value ? 0 : (value < low ? low : value);  // NOLINT(misc-*)
    return over ? Limits::max() : static_cast<To>(safe);
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_SCALAR_H_
