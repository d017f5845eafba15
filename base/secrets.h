// Reads files of tokens, keys and certificates. No error quotes their contents.

#ifndef FANFOLD_BASE_SECRETS_H_
#define FANFOLD_BASE_SECRETS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace fanfold::base {

// Returns the text of a file of at most 1 MiB, without any UTF-8 byte order mark.
absl::StatusOr<std::string> ReadSecretFile(const std::string& path);

struct TokenLine {
  std::string token;
  std::vector<std::pair<std::string, std::string>> settings;  // The NAME=VALUE words after it.
};

// Returns the lines that are neither blank nor comments, and fails if there is none. A comment
// starts with "#", and is that alone or has a space in it.
absl::StatusOr<std::vector<TokenLine>> ReadTokens(const std::string& path);

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_SECRETS_H_
