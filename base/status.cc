#include "base/status.h"

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"

namespace fanfold::base {

absl::Status Annotate(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  absl::Status annotated(status.code(), Cat(context, ": ", status.message()));
  status.ForEachPayload([&](absl::string_view key, const absl::Cord& payload) {
    annotated.SetPayload(key, payload);
  });
  return annotated;
}

std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 200;
  size_t length = std::min(text.size(), kLongest);
  // A cut inside a UTF-8 sequence would make the message invalid as a protobuf string.
  while (length > 0 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;
  return Cat("\"", absl::Utf8SafeCEscape({text.data(), length}),
             length < text.size() ? "...\"" : "\"");
}

}  // namespace fanfold::base
