#include "base/units.h"

#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/status.h"

namespace fanfold::base {

absl::StatusOr<int64_t> ParseBytes(const std::string& text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  const size_t digits = std::min(lower.find_first_not_of("0123456789."), lower.size());
  const std::string unit(absl::StripAsciiWhitespace(lower.substr(digits)));
  double scale = unit.empty() || unit == "b" ? 1 : 0;
  if (const size_t power = std::string_view("kmgt").find(unit[0]); power != std::string::npos) {
    const std::string rest = unit.substr(1);
    if (rest.empty()) {
      const std::string prefix = absl::AsciiStrToUpper(unit);
      return Invalid(Quote(text), " is ambiguous: end it in ", prefix, "iB (powers of 1024) or ",
                     prefix, "B (powers of 1000)");
    }
    if (rest == "b") scale = std::pow(1000.0, power + 1);
    if (rest == "i" || rest == "ib") scale = std::pow(1024.0, power + 1);
  }
  double number = 0;
  if (scale == 0 || !absl::SimpleAtod(lower.substr(0, digits), &number) ||
      number * scale >= 0x1p62) {
    return Invalid(Quote(text), " is not a size such as 512MiB or 2GiB");
  }
  return std::llround(number * scale);
}

absl::StatusOr<absl::Duration> ParseDuration(const std::string& text) {
  absl::Duration duration;
  if (!absl::ParseDuration(absl::StripAsciiWhitespace(text), &duration) ||
      duration < absl::ZeroDuration() || duration == absl::InfiniteDuration()) {
    return Invalid(Quote(text), " is not a duration such as 500us, 20ms or 30s");
  }
  return duration;
}

std::string FormatBytes(int64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto size = static_cast<double>(bytes);
  size_t unit = 0;
  for (; size >= 1024; size /= 1024) ++unit;
  return absl::StrFormat("%.4g %s", size, kUnits[unit]);
}

}  // namespace fanfold::base
