#include "client/cli/formats/cell.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace fanfold::cli {
namespace {

constexpr std::string_view kDigits = "0123456789";

// Reads a number with the given decimal and thousands marks. Returns nothing if a mark is out of
// place.
std::optional<Number> ReadWithMark(std::string text, char decimal, char thousands) {
  const size_t start = text.find_first_of("+-") == 0 ? 1 : 0;
  size_t end = std::min(text.find_first_not_of(kDigits, start), text.size());
  const char group = text[end];
  const bool grouped = group == thousands || group == ' ' || group == '\'';
  if (grouped && (end == start || end > start + 3 || text[start] == '0')) return std::nullopt;
  for (; grouped && text[end] == group; end += 3) {
    text.erase(end, 1);
    if (std::min(text.find_first_not_of(kDigits, end), text.size()) != end + 3) return std::nullopt;
  }
  if (text.find(thousands) != std::string::npos) return std::nullopt;
  if (grouped && text.find_first_of("eE") != std::string::npos) return std::nullopt;
  std::ranges::replace(text, decimal, '.');
  return ParseNumber(text);
}

}  // namespace

CellReadings ReadCell(std::string_view cell) {
  std::string text(cell);
  if (std::ranges::any_of(text, [](char c) { return (c & 0x80) != 0; })) {
    // The minus sign, two no-break spaces, and the Swiss apostrophe.
    absl::StrReplaceAll({{"\u2212", "-"}, {"\u00A0", " "}, {"\u202F", " "}, {"\u2019", "'"}},
                        &text);
  }
  return {ReadWithMark(text, '.', ','), ReadWithMark(text, ',', '.')};
}

bool MarksMissingValue(std::string_view cell) {
  constexpr auto kWords =
      std::to_array<std::string_view>({"na", "n/a", "<na>", "null", "none", "#n/a", "#div/0!",
                                       "#value!", "#ref!", "#num!", "#name?", "#null!"});
  return std::ranges::count(kWords, absl::AsciiStrToLower(std::string(cell))) > 0;
}

}  // namespace fanfold::cli
