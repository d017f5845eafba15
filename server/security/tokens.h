// The bearer tokens that the server accepts.

#ifndef FANFOLD_SERVER_SECURITY_TOKENS_H_
#define FANFOLD_SERVER_SECURITY_TOKENS_H_

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace fanfold::server {

// Holds only digests, and no message ever holds a token.
class Tokens {
 public:
  // One token a line.
  static absl::StatusOr<Tokens> Load(const std::string& path);

  // UNAUTHENTICATED unless the header is "Bearer TOKEN". Its time depends only on the header's
  // length and on how many tokens there are.
  absl::Status Check(std::string_view authorization) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest DigestOf(std::string_view token);

  std::vector<Digest> digests_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_SECURITY_TOKENS_H_
