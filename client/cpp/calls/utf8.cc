#include "client/cpp/calls/utf8.h"

#include <bit>

#include "absl/strings/escaping.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {
namespace {

bool IsUtf8(std::string_view text) {
  constexpr uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  for (size_t i = 0; i < text.size();) {
    const auto lead = static_cast<uint8_t>(text[i++]);
    const int length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4) return false;
    uint32_t point = lead & (0x7FU >> length);
    for (int rest = length - 1; rest > 0; --rest) {
      if (i == text.size() || (text[i] & 0xC0) != 0x80) return false;
      point = point << 6 | (text[i++] & 0x3F);
    }
    const bool surrogate = point >= 0xD800 && point <= 0xDFFF;
    if (point < kSmallest[length] || point > 0x10FFFF || surrogate) return false;
  }
  return true;
}

}  // namespace

void RequireUtf8(const std::string& text, const char* what) {
  if (!IsUtf8(text)) {
    FailInvalid(what, " \"", absl::CHexEscape(text.substr(0, 100)), "\" is not UTF-8");
  }
}

}  // namespace fanfold::internal
