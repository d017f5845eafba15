// Making and passing on absl::Status.

#ifndef FANFOLD_BASE_STATUS_H_
#define FANFOLD_BASE_STATUS_H_

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define FANFOLD_RETURN_IF_ERROR(expression)                                   \
  do {                                                                        \
    if (::absl::Status fanfold_status = (expression); !fanfold_status.ok()) { \
      return fanfold_status;                                                  \
    }                                                                         \
  } while (false)

#define FANFOLD_JOIN_INNER(a, b) a##b
#define FANFOLD_JOIN(a, b) FANFOLD_JOIN_INNER(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define FANFOLD_ASSIGN_OR_RETURN(target, expression)           \
  auto FANFOLD_JOIN(fanfold_result_, __LINE__) = (expression); \
  if (!FANFOLD_JOIN(fanfold_result_, __LINE__).ok()) {         \
    return FANFOLD_JOIN(fanfold_result_, __LINE__).status();   \
  }                                                            \
  target = *std::move(FANFOLD_JOIN(fanfold_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace fanfold::base {

namespace internal {
// Debian's Abseil has a string_view of its own, which std::string_view does not convert to.
inline absl::string_view Piece(std::string_view text) { return {text.data(), text.size()}; }
template <typename T>
const T& Piece(const T& piece) {
  return piece;
}
}  // namespace internal

// absl::StrCat that also takes std::string_view.
template <typename... Pieces>
std::string Cat(const Pieces&... pieces) {
  return absl::StrCat(internal::Piece(pieces)...);
}

template <typename... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(Cat(pieces...));
}

// Returns `status` with "context: " before its message. The code and payloads are kept.
absl::Status Annotate(const absl::Status& status, std::string_view context);

// A user's text made safe for a message or a log: in quotes, with control characters escaped, and
// shortened if it is long.
std::string Quote(std::string_view text);

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_STATUS_H_
