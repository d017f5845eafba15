#include "client/cli/values/convert.h"

#include <unistd.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/float16.h"
#include "base/shape.h"
#include "base/units.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

template <typename T>
concept HalfFloat = std::same_as<T, base::Float16> || std::same_as<T, base::BFloat16>;

// Calls `body` with a value of the dtype's element type.
template <typename Body>
Tensor WithElementType(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
    case DType::kFloat16:
      return body(base::Float16{});
    case DType::kBFloat16:
      return body(base::BFloat16{});
    case DType::kInt8:
      return body(int8_t{});
    case DType::kUInt8:
      return body(uint8_t{});
    case DType::kInt32:
      return body(int32_t{});
    case DType::kInt64:
      return body(int64_t{});
    case DType::kBool:
      break;
  }
  return body(bool{});
}

// An element as a double or a 64-bit integer. A file's elements need not be aligned.
template <typename T>
auto LoadElement(const std::byte* elements, int64_t index) {
  std::conditional_t<std::same_as<T, bool>, uint8_t, T> element;
  std::memcpy(&element, elements + index * sizeof(element), sizeof(element));
  if constexpr (HalfFloat<T>) {
    return double{element.ToFloat()};
  } else if constexpr (std::floating_point<T>) {
    return double{element};
  } else if constexpr (std::same_as<T, bool>) {
    return int64_t{element != 0};
  } else if constexpr (std::same_as<T, uint64_t>) {
    return element;
  } else {
    return int64_t{element};
  }
}

// Returns whether `to` could take the value.
template <typename To, typename From>
bool StoreElement(From value, To& to) {
  const auto number = static_cast<double>(value);
  if constexpr (HalfFloat<To>) {
    to = To::From(number);
    return std::isfinite(to.ToFloat()) || !std::isfinite(number);
  } else if constexpr (std::floating_point<To>) {
    to = static_cast<To>(value);
    return std::isfinite(to) || !std::isfinite(number);
  } else if constexpr (std::floating_point<From>) {
    return value == std::trunc(value) && value >= -0x1p63 && value < 0x1p63 &&
           StoreElement(static_cast<int64_t>(value), to);
  } else {
    to = static_cast<To>(value);
    using Limits = std::numeric_limits<To>;
    return std::cmp_greater_equal(value, int64_t{Limits::min()}) &&
           std::cmp_less_equal(value, int64_t{Limits::max()});
  }
}

[[noreturn]] void RefuseElement(const std::string& value, int64_t index, const Shape& shape,
                                DType dtype) {
  Shape position(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    position[axis] = index % shape[axis];
  }
  internal::FailInvalid(DTypeName(dtype), " cannot hold the value ", value,
                        shape.empty() ? "" : " at " + base::FormatShape(position));
}

// `load` gives the element at an index.
template <typename Load>
Tensor ConvertEach(const Shape& shape, DType dtype, Load load) {
  return WithElementType(dtype, [&]<typename To>(To) {
    Tensor result = Tensor::Empty(dtype, shape);
    To* elements = reinterpret_cast<To*>(result.bytes().data());
    for (int64_t i = 0, size = result.size(); i < size; ++i) {
      const auto value = load(i);
      if (StoreElement(value, elements[i])) continue;
      if constexpr (std::is_floating_point_v<decltype(value)>) {
        RefuseElement(absl::StrFormat("%.15g", value), i, shape, dtype);
      } else {
        RefuseElement(std::to_string(value), i, shape, dtype);
      }
    }
    return result;
  });
}

template <typename From>
Tensor ConvertFrom(const Tensor& tensor, DType dtype) {
  const std::byte* elements = tensor.bytes().data();
  return ConvertEach(tensor.shape(), dtype,
                     [elements](int64_t i) { return LoadElement<From>(elements, i); });
}

}  // namespace

Tensor Convert(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  return WithElementType(tensor.dtype(),
                         [&]<typename From>(From) { return ConvertFrom<From>(tensor, dtype); });
}

Tensor Convert(const Plain& plain, DType dtype) {
  return std::visit(
      [&]<typename T>(const std::vector<T>& values) {
        using Wide = std::conditional_t<std::floating_point<T>, double, int64_t>;
        return ConvertEach(plain.shape, dtype, [&](int64_t i) -> Wide { return values[i]; });
      },
      plain.values);
}

DType DefaultDType(const Plain& plain) {
  if (std::holds_alternative<std::vector<double>>(plain.values)) return DType::kFloat32;
  return std::holds_alternative<std::vector<bool>>(plain.values) ? DType::kBool : DType::kInt64;
}

DType StorageDTypeOf(ForeignInteger type) {
  if (type == ForeignInteger::kUInt64) return DType::kInt64;
  return type == ForeignInteger::kUInt32 ? DType::kInt32 : DType::kFloat16;
}

Tensor Widen(const Tensor& stored, ForeignInteger type) {
  switch (type) {
    case ForeignInteger::kInt16:
      return ConvertFrom<int16_t>(stored, DType::kInt32);
    case ForeignInteger::kUInt16:
      return ConvertFrom<uint16_t>(stored, DType::kInt32);
    case ForeignInteger::kUInt32:
      return ConvertFrom<uint32_t>(stored, DType::kInt64);
    case ForeignInteger::kUInt64:
      break;
  }
  return ConvertFrom<uint64_t>(stored, DType::kInt64);
}

void RequireMemoryFor(uint64_t bytes) {
  const int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (bytes > memory) {
    internal::Fail(Code::kResourceExhausted, "it takes ", bytes, " bytes, and this machine has ",
                   base::FormatBytes(memory), " of memory");
  }
}

}  // namespace fanfold::cli
