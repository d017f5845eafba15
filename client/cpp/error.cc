#include "fanfold/error.h"

#include <array>

#include "client/cpp/fail.h"

namespace fanfold {

Code internal::CodeFromWire(int number) {
  const auto code = static_cast<Code>(number);
  return code >= Code::kCancelled && code <= Code::kUnauthenticated ? code : Code::kUnknown;
}

std::string_view CodeName(Code code) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND",
       "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION",
       "ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS",
       "UNAUTHENTICATED"});
  return kNames[static_cast<size_t>(internal::CodeFromWire(static_cast<int>(code))) - 1];
}

}  // namespace fanfold
