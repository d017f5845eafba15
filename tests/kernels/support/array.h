// Tensors as plain lists of numbers. Nothing here shares code with the kernels under test.

#ifndef FANFOLD_TESTS_KERNELS_SUPPORT_ARRAY_H_
#define FANFOLD_TESTS_KERNELS_SUPPORT_ARRAY_H_

#include <limits>
#include <ostream>
#include <string>
#include <vector>

#include "kernels/core/tensor.h"

namespace fanfold::kernels::test {

// Holds every value of every dtype exactly, with bits to spare for a float64 reference.
using Number = long double;
static_assert(std::numeric_limits<Number>::digits >= 64);

inline constexpr Number kInf = std::numeric_limits<Number>::infinity();
inline constexpr Number kNan = std::numeric_limits<Number>::quiet_NaN();

inline constexpr DType kF32 = DType::kFloat32, kF64 = DType::kFloat64, kF16 = DType::kFloat16,
                       kBF16 = DType::kBFloat16, kI8 = DType::kInt8, kU8 = DType::kUInt8,
                       kI32 = DType::kInt32, kI64 = DType::kInt64, kBool = DType::kBool;
inline constexpr std::array kFloatDTypes = {kF32, kF64, kF16, kBF16};
inline constexpr std::array kIntegerDTypes = {kI8, kU8, kI32, kI64};

struct Array {
  int64_t size() const { return static_cast<int64_t>(values.size()); }
  int rank() const { return static_cast<int>(shape.size()); }

  DType dtype = kF32;
  Shape shape;
  std::vector<Number> values;  // A reference leaves floats unrounded.
};
using Arrays = std::vector<Array>;

// Equal bits, except that all NaNs are one.
bool operator==(const Array& a, const Array& b);
std::ostream& operator<<(std::ostream& out, const Array& array);

// These round their values to the dtype.
Array Shaped(DType dtype, const Shape& shape, std::vector<Number> values);
Array List(DType dtype, std::vector<Number> values);
Array Scalar(DType dtype, Number value);
Array Full(DType dtype, const Shape& shape, Number value);

// The finite extremes of a dtype.
Number Lowest(DType dtype);
Number Highest(DType dtype);

// The distance between neighbouring values of a float dtype at this magnitude.
Number Ulp(DType dtype, Number value);

// To nearest even for a float dtype. Other dtypes must hold the value.
Number Round(DType dtype, Number value);

// An integer reduced into an integer dtype's range.
Number Wrap(DType dtype, __int128 value);

// The value of a 16-bit pattern.
Number FromBits(DType dtype, uint16_t bits);

Tensor Encode(const Array& array);
Array Decode(const Tensor& tensor);

// A float may be `ulps` from its reference, measured at a magnitude of at least `floor`. The
// default admits only correct rounding, give or take a second rounding from a wider type.
struct Tolerance {
  Number ulps = 0.501;
  Number floor = 0;
};

// Describes the first difference; empty if there is none.
std::string Mismatch(const Array& actual, const Array& reference, Tolerance tolerance = {});

// For each element of `wide` in order, the element of `narrow` that broadcasts to it.
std::vector<int64_t> BroadcastSources(const Shape& narrow, const Shape& wide);

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_SUPPORT_ARRAY_H_
