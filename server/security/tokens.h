// The bearer tokens that the server accepts.

#ifndef FANFOLD_SERVER_SECURITY_TOKENS_H_
#define FANFOLD_SERVER_SECURITY_TOKENS_H_

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace fanfold::server {

// It keeps only SHA-256 digests of the tokens, and never puts a token in an error.
class Tokens {
 public:
  // Reads a file with one token on each line.
  static absl::StatusOr<Tokens> Load(const std::string& path);

  // Fails with UNAUTHENTICATED unless the header is "Bearer TOKEN". Its running time depends only
  // on the header's length and the number of tokens.
  absl::Status Check(std::string_view authorization) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest DigestOf(std::string_view token);

  std::vector<Digest> digests_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_SECURITY_TOKENS_H_
