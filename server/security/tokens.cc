#include "server/security/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "absl/strings/match.h"
#include "base/secrets.h"
#include "base/status.h"

namespace fanfold::server {

Tokens::Digest Tokens::DigestOf(std::string_view token) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

absl::StatusOr<Tokens> Tokens::Load(const std::string& path) {
  FANFOLD_ASSIGN_OR_RETURN(const std::vector<std::string> lines, base::ReadTokens(path));
  Tokens tokens;
  for (const std::string& line : lines) tokens.digests_.push_back(DigestOf(line));
  return tokens;
}

absl::Status Tokens::Check(std::string_view authorization) const {
  constexpr absl::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase({authorization.data(), authorization.size()}, kScheme))
    return absl::UnauthenticatedError("this server needs a token, and none was sent");
  const Digest given = DigestOf(authorization.substr(kScheme.size()));
  int matches = 0;
  for (const Digest& digest : digests_)
    matches += CRYPTO_memcmp(given.data(), digest.data(), digest.size()) == 0 ? 1 : 0;
  return matches > 0 ? absl::OkStatus()
                     : absl::UnauthenticatedError("this server does not accept that token");
}

}  // namespace fanfold::server
