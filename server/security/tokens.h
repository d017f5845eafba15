// The bearer tokens that the server accepts.

#ifndef FANFOLD_SERVER_SECURITY_TOKENS_H_
#define FANFOLD_SERVER_SECURITY_TOKENS_H_

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace fanfold::server {

// What a token allows. The default allows everything.
struct Scope {
  // The two checks fail with PERMISSION_DENIED. `verb` is what a worker may not do, such as "put".
  absl::Status CheckNamespace(std::string_view wanted) const;
  absl::Status CheckNotWorker(std::string_view verb) const;

  bool operator==(const Scope&) const = default;

  std::optional<std::string> name_space;  // The only one that the token may use.
  bool worker = false;
};

// It keeps only SHA-256 digests of the tokens, and never puts a token in an error.
class Tokens {
 public:
  // Reads a file with one token on each line, and any settings of its scope after it.
  static absl::StatusOr<Tokens> Load(const std::string& path);

  // Fails with UNAUTHENTICATED unless the header is "Bearer TOKEN". Its running time depends only
  // on the header's length and the number of tokens.
  absl::StatusOr<Scope> Check(std::string_view authorization) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest DigestOf(std::string_view token);

  std::vector<Digest> digests_;
  std::vector<Scope> scopes_;  // One for each digest.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_SECURITY_TOKENS_H_
