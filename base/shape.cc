#include "base/shape.h"

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace fanfold::base {

absl::StatusOr<DType> ParseDType(std::string_view name) {
  for (DType dtype : kAllDTypes) {
    if (absl::EqualsIgnoreCase(internal::Piece(name), internal::Piece(DTypeName(dtype)))) {
      return dtype;
    }
  }
  const auto append = [](std::string* out, DType dtype) { out->append(DTypeName(dtype)); };
  return Invalid("unknown dtype ", Quote(name), "; the dtypes are ",
                 absl::StrJoin(kAllDTypes, ", ", append));
}

std::string FormatShape(std::span<const int64_t> shape) {
  const bool cut = shape.size() > kMaxRank;
  return Cat("[", absl::StrJoin(cut ? shape.first(kMaxRank) : shape, ","), cut ? ",...]" : "]");
}

absl::StatusOr<int64_t> CheckedElementCount(std::span<const int64_t> shape) {
  if (shape.size() > kMaxRank) {
    return Invalid("rank ", shape.size(), " is over the limit of ", kMaxRank);
  }
  int64_t count = 1;
  bool empty = false;
  for (int64_t size : shape) {
    if (size < 0) return Invalid("shape ", FormatShape(shape), " has a negative size");
    if (size == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(count, size, &count) || count > kMaxElements) {
      return Invalid("the element count of shape ", FormatShape(shape), " overflows");
    }
  }
  return empty ? 0 : count;
}

absl::StatusOr<int64_t> CheckedByteCount(DType dtype, std::span<const int64_t> shape) {
  FANFOLD_ASSIGN_OR_RETURN(const int64_t count, CheckedElementCount(shape));
  return count * ElementBytes(dtype);
}

}  // namespace fanfold::base
