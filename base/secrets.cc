#include "base/secrets.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"

namespace fanfold::base {

absl::StatusOr<std::string> ReadSecretFile(const std::string& path) {
  constexpr int kMostBytes = 1 << 20;
  std::string text(kMostBytes + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  text.resize(file.read(text.data(), kMostBytes + 1).gcount());
  if (file.good()) return Invalid(Quote(path), " is over the limit of 1 MiB");
  if (!file.eof()) return Invalid("cannot read ", Quote(path), ": ", std::strerror(errno));
  if (text.find('\0') != std::string::npos)
    return Invalid(Quote(path), " is binary or UTF-16, and must be ASCII or UTF-8 text");
  return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

absl::StatusOr<std::vector<TokenLine>> ReadTokens(const std::string& path) {
  FANFOLD_ASSIGN_OR_RETURN(const std::string text, ReadSecretFile(path));
  std::vector<TokenLine> lines;
  for (absl::string_view line :
       absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipWhitespace())) {
    const std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\v\f"), absl::SkipEmpty());
    if (words[0] == "#" || (words[0].starts_with('#') && words.size() > 1)) continue;
    TokenLine& read = lines.emplace_back(TokenLine{words[0]});
    bool valid = std::ranges::all_of(read.token, absl::ascii_isgraph);
    for (size_t i = 1; valid && i < words.size(); ++i) {
      valid = words[i].find('=') != std::string::npos;
      read.settings.push_back(absl::StrSplit(words[i], absl::MaxSplits('=', 1)));
    }
    if (!valid) {
      return Invalid("token ", lines.size(), " in ", Quote(path),
                     " must be printable ASCII with no spaces, alone on its line or followed by "
                     "namespace=NAME and role=ROLE");
    }
  }
  if (lines.empty()) return Invalid(Quote(path), " holds no token");
  return lines;
}

}  // namespace fanfold::base
