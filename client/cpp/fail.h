// Throwing Error.

#ifndef FANFOLD_CLIENT_CPP_FAIL_H_
#define FANFOLD_CLIENT_CPP_FAIL_H_

#include <utility>

#include "base/status.h"
#include "fanfold/error.h"

namespace fanfold::internal {

// A number that gRPC does not define becomes kUnknown.
Code CodeFromWire(int number);

template <typename... Pieces>
[[noreturn]] void Fail(Code code, const Pieces&... pieces) {
  throw Error(code, base::Cat(pieces...));
}

template <typename... Pieces>
[[noreturn]] void FailInvalid(const Pieces&... pieces) {
  Fail(Code::kInvalidArgument, pieces...);
}

[[noreturn]] inline void FailMalformed(const char* what) {
  Fail(Code::kInternal, "the server's reply has ", what);
}

inline Error ClosedError() { return {Code::kCancelled, "the client was closed"}; }

inline void OrThrow(const absl::Status& status) {
  if (!status.ok()) Fail(CodeFromWire(status.raw_code()), status.message());
}

template <typename T>
T OrThrow(absl::StatusOr<T> value) {
  OrThrow(value.status());
  return *std::move(value);
}

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_FAIL_H_
