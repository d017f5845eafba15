// Files of tokens, keys and certificates, as people save them. No error quotes their contents.

#ifndef FANFOLD_BASE_SECRETS_H_
#define FANFOLD_BASE_SECRETS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace fanfold::base {

// The text, of at most 1 MiB, without a UTF-8 byte order mark.
absl::StatusOr<std::string> ReadSecretFile(const std::string& path);

// One a line, without the white space around it; at least one.
absl::StatusOr<std::vector<std::string>> ReadTokens(const std::string& path);

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_SECRETS_H_
