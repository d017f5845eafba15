// The element types of tensors.

#ifndef FANFOLD_DTYPE_H_
#define FANFOLD_DTYPE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace fanfold {

enum class DType : uint8_t {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kInt8,
  kUInt8,
  kInt32,
  kInt64,
  kBool,
};

inline constexpr std::array kAllDTypes = {DType::kFloat32,  DType::kFloat64, DType::kFloat16,
                                          DType::kBFloat16, DType::kInt8,    DType::kUInt8,
                                          DType::kInt32,    DType::kInt64,   DType::kBool};

// The name on the wire, such as "float32".
constexpr std::string_view DTypeName(DType dtype) {
  constexpr std::array<std::string_view, kAllDTypes.size()> kNames = {
      "float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool"};
  return kNames[static_cast<size_t>(dtype)];
}

constexpr int64_t ElementBytes(DType dtype) {
  constexpr std::array<int64_t, kAllDTypes.size()> kBytes = {4, 8, 2, 2, 1, 1, 4, 8, 1};
  return kBytes[static_cast<size_t>(dtype)];
}

constexpr bool IsFloat(DType dtype) { return dtype <= DType::kBFloat16; }
constexpr bool IsInteger(DType dtype) { return !IsFloat(dtype) && dtype != DType::kBool; }

}  // namespace fanfold

#endif  // FANFOLD_DTYPE_H_
