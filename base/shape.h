// The checks that every description of a tensor must pass, wherever it comes from.

#ifndef FANFOLD_BASE_SHAPE_H_
#define FANFOLD_BASE_SHAPE_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "fanfold/dtype.h"

namespace fanfold::base {

inline constexpr int kMaxRank = 64;

// Small enough that bytes, and sums of many tensors' bytes, cannot overflow 64 bits.
inline constexpr int64_t kMaxElements = int64_t{1} << 56;

// Reads a dtype's name in any letter case.
absl::StatusOr<DType> ParseDType(std::string_view name);

// Formats a shape as "[2,3]".
std::string FormatShape(std::span<const int64_t> shape);

// Fails on a rank past kMaxRank, a negative size, or non-zero sizes that multiply past
// kMaxElements.
absl::StatusOr<int64_t> CheckedElementCount(std::span<const int64_t> shape);
absl::StatusOr<int64_t> CheckedByteCount(DType dtype, std::span<const int64_t> shape);

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_SHAPE_H_
