// The exception that every failure of the client throws.

#ifndef FANFOLD_ERROR_H_
#define FANFOLD_ERROR_H_

#include <stdexcept>
#include <string>
#include <string_view>

namespace fanfold {

// gRPC's status codes, with gRPC's numbers.
enum class Code {
  kCancelled = 1,
  kUnknown = 2,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kAlreadyExists = 6,
  kPermissionDenied = 7,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kOutOfRange = 11,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15,
  kUnauthenticated = 16,
};

// Such as "INVALID_ARGUMENT".
std::string_view CodeName(Code code);

class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}

  Code code() const { return code_; }

 private:
  Code code_;
};

}  // namespace fanfold

#endif  // FANFOLD_ERROR_H_
