#include "tests/kernels/support/array.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <sstream>

namespace fanfold::kernels::test {
namespace {

struct FloatFormat {
  int fraction_bits, bias;
};

FloatFormat FormatOf(DType dtype) {
  if (dtype == kF16) return {10, 15};
  if (dtype == kBF16) return {7, 127};
  return dtype == kF32 ? FloatFormat{23, 127} : FloatFormat{52, 1023};
}

// Of the leading bit, or of the smallest normal number if that is higher.
int ExponentOf(DType dtype, Number value) {
  const int bias = FormatOf(dtype).bias;
  return std::clamp(std::ilogb(static_cast<double>(value)), 1 - bias, bias);
}

uint16_t ToBits(DType dtype, Number value) {
  const auto [fraction_bits, bias] = FormatOf(dtype);
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (!std::isfinite(value))
    return std::isnan(value) ? 0x7FFF : sign | (2 * bias + 1) << fraction_bits;
  const int units = static_cast<int>(static_cast<double>(std::fabs(value) / Ulp(dtype, value)));
  return sign | (((ExponentOf(dtype, value) + bias - 1) << fraction_bits) + units);
}

template <typename Visitor>
void VisitStorage(DType dtype, Visitor visit) {
  if (dtype == kF32) return visit(float{});
  if (dtype == kF64) return visit(double{});
  if (dtype == kF16 || dtype == kBF16) return visit(uint16_t{});
  if (dtype == kI8) return visit(int8_t{});
  if (dtype == kI32) return visit(int32_t{});
  return dtype == kI64 ? visit(int64_t{}) : visit(uint8_t{});
}

bool Identical(Number a, Number b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

}  // namespace

bool operator==(const Array& a, const Array& b) {
  return a.dtype == b.dtype && a.shape == b.shape &&
         std::ranges::equal(a.values, b.values, Identical);
}

std::ostream& operator<<(std::ostream& out, const Array& array) {
  out << DTypeName(array.dtype) << FormatShape(array.shape) << " {"
      << std::setprecision(ElementBytes(array.dtype) == 8 ? 19 : 10);
  for (int64_t i = 0; i < std::min<int64_t>(array.size(), 24); ++i) out << " " << array.values[i];
  return out << (array.size() > 24 ? " ... }" : " }");
}

Array Shaped(DType dtype, const Shape& shape, std::vector<Number> values) {
  for (Number& value : values) value = Round(dtype, value);
  return {dtype, shape, std::move(values)};
}

Array List(DType dtype, std::vector<Number> values) {
  const Shape shape = {static_cast<int64_t>(values.size())};
  return Shaped(dtype, shape, std::move(values));
}

Array Scalar(DType dtype, Number value) { return Shaped(dtype, {}, {value}); }

Array Full(DType dtype, const Shape& shape, Number value) {
  return {dtype, shape, std::vector<Number>(ElementCount(shape), Round(dtype, value))};
}

Number Lowest(DType dtype) {
  if (dtype == kU8 || dtype == kBool) return 0;
  return -Highest(dtype) - (IsFloat(dtype) ? 0 : 1);
}

Number Highest(DType dtype) {
  constexpr std::array<Number, 9> kHighest = {0x1.FFFFFEp127L,
                                              0x1.FFFFFFFFFFFFFp1023L,
                                              65504,
                                              0x1.FEp127L,
                                              127,
                                              255,
                                              0x1p31L - 1,
                                              0x1p63L - 1,
                                              1};
  return kHighest[static_cast<size_t>(dtype)];
}

Number Ulp(DType dtype, Number value) {
  return std::ldexp(1.0, ExponentOf(dtype, value) - FormatOf(dtype).fraction_bits);
}

Number Round(DType dtype, Number value) {
  if (dtype == kF32) return static_cast<float>(value);
  if (dtype == kF64) return static_cast<double>(value);
  if (!IsFloat(dtype)) return value + 0;
  const Number ulp = Ulp(dtype, value);
  const Number rounded = std::rint(value / ulp) * ulp;
  return std::fabs(rounded) > Highest(dtype) ? std::copysign(kInf, value) : rounded;
}

Number Wrap(DType dtype, __int128 value) {
  if (dtype == kI8) return static_cast<int8_t>(value);
  if (dtype == kI32) return static_cast<int32_t>(value);
  return dtype == kI64 ? static_cast<int64_t>(value) : static_cast<uint8_t>(value);
}

Number FromBits(DType dtype, uint16_t bits) {
  const auto [fraction_bits, bias] = FormatOf(dtype);
  const int exponent = (bits & 0x7FFF) >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const Number sign = bits >= 0x8000 ? -1 : 1;
  if (exponent == 2 * bias + 1) return fraction == 0 ? sign * kInf : kNan;
  return sign * std::ldexp(exponent == 0 ? fraction : fraction + (1 << fraction_bits),
                           std::max(exponent, 1) - bias - fraction_bits);
}

Tensor Encode(const Array& array) {
  Tensor tensor{array.dtype, array.shape};
  tensor.data.reset(new std::byte[tensor.byte_count()], std::default_delete<std::byte[]>());
  VisitStorage(array.dtype, [&]<typename T>(T) {
    std::ranges::transform(array.values, tensor.elements<T>().begin(), [&](Number value) -> T {
      if constexpr (std::is_same_v<T, uint16_t>) return ToBits(array.dtype, value);
      return static_cast<T>(value);
    });
  });
  return tensor;
}

Array Decode(const Tensor& tensor) {
  Array array{tensor.dtype, tensor.shape, std::vector<Number>(tensor.size())};
  VisitStorage(tensor.dtype, [&]<typename T>(T) {
    std::ranges::transform(tensor.elements<T>(), array.values.begin(), [&](T element) -> Number {
      if constexpr (std::is_same_v<T, uint16_t>) return FromBits(tensor.dtype, element);
      return element;
    });
  });
  return array;
}

std::string Mismatch(const Array& actual, const Array& reference, Tolerance tolerance) {
  const auto describe = [&](const auto&... pieces) {
    std::ostringstream out;
    out << std::setprecision(20);
    (out << ... << pieces);
    out << "\n  got      " << actual << "\n  expected " << reference;
    return out.str();
  };
  if (actual.dtype != reference.dtype || actual.shape != reference.shape)
    return describe("the dtype or shape differs");
  for (int64_t i = 0; i < actual.size(); ++i) {
    const Number got = actual.values[i];
    const Number wanted = reference.values[i];
    if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
    if (IsFloat(actual.dtype)) {
      const Number slack =
          tolerance.ulps * Ulp(actual.dtype, std::max(std::fabs(wanted), tolerance.floor));
      if (std::fabs(got - wanted) <= slack) continue;
      if (std::isinf(got) && got == Round(actual.dtype, wanted + std::copysign(slack, got)))
        continue;
    }
    return describe("element ", i, " is ", got, ", not ", wanted);
  }
  return "";
}

std::vector<int64_t> BroadcastSources(const Shape& narrow, const Shape& wide) {
  std::vector<int64_t> sources = {0};
  for (size_t axis = 0; axis < wide.size(); ++axis) {
    const size_t from_end = wide.size() - axis;
    const int64_t size = from_end <= narrow.size() ? narrow[narrow.size() - from_end] : 1;
    std::vector<int64_t> longer;
    longer.reserve(sources.size() * wide[axis]);
    for (int64_t source : sources) {
      for (int64_t i = 0; i < wide[axis]; ++i)
        longer.push_back(source * size + (size == 1 ? 0 : i));
    }
    sources = std::move(longer);
  }
  return sources;
}

}  // namespace fanfold::kernels::test
