#include "server/security/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "base/secrets.h"
#include "base/status.h"

namespace fanfold::server {
namespace {

// No error quotes a word of the line, which may be a piece of a token.
absl::StatusOr<Scope> ParseScope(const base::TokenLine& line) {
  if (absl::StrContains(line.token, "namespace=") || absl::StrContains(line.token, "role="))
    return base::Invalid("the line must start with the token, and a space before each setting");
  Scope scope;
  std::set<std::string> given;
  for (const auto& [name, value] : line.settings) {
    if (name != "namespace" && name != "role")
      return base::Invalid("only namespace=NAME and role=ROLE may follow a token");
    if (!given.insert(name).second) return base::Invalid(name, "= is given twice");
    if (name == "role" && value != "worker" && value != "admin")
      return base::Invalid("role= must be worker or admin");
    if (name == "namespace" && value.find_first_of("\"'") != std::string::npos)
      return base::Invalid("namespace= takes a name with no quotes and no spaces");
    if (name == "namespace") scope.name_space = value;
    if (name == "role") scope.worker = value == "worker";
  }
  return scope;
}

}  // namespace

absl::Status Scope::CheckNamespace(std::string_view wanted) const {
  if (!name_space || *name_space == wanted) return absl::OkStatus();
  return absl::PermissionDeniedError(
      base::Cat("this token is for the namespace ", base::Quote(*name_space), ", and not ",
                wanted.empty() ? "the default one" : base::Quote(wanted)));
}

absl::Status Scope::CheckNotWorker(std::string_view verb) const {
  if (!worker) return absl::OkStatus();
  return absl::PermissionDeniedError(base::Cat("this token has role=worker, which may not ", verb));
}

Tokens::Digest Tokens::DigestOf(std::string_view token) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

absl::StatusOr<Tokens> Tokens::Load(const std::string& path) {
  FANFOLD_ASSIGN_OR_RETURN(const std::vector<base::TokenLine> lines, base::ReadTokens(path));
  Tokens tokens;
  std::map<Digest, Scope> seen;
  const bool scoped =
      std::ranges::any_of(lines, [](const auto& line) { return !line.settings.empty(); });
  for (const base::TokenLine& line : lines) {
    const std::string which =
        base::Cat("token ", tokens.scopes_.size() + 1, " in ", base::Quote(path));
    // The first release took such a line for a token, so a file that it could read keeps working.
    if (line.token.starts_with('#')) {
      const std::string doubt = which + " starts with #; for a comment, put a space after the #";
      if (scoped) return base::Invalid(doubt);
      spdlog::warn("{}. As it stands, it is a token that may do everything", doubt);
    }
    const absl::StatusOr<Scope> scope = ParseScope(line);
    FANFOLD_RETURN_IF_ERROR(base::Annotate(scope.status(), which));
    const Digest digest = DigestOf(line.token);
    if (seen.try_emplace(digest, *scope).first->second != *scope)
      return base::Invalid(which, " repeats an earlier one, with another namespace or role");
    tokens.digests_.push_back(digest);
    tokens.scopes_.push_back(*scope);
  }
  return tokens;
}

absl::StatusOr<Scope> Tokens::Check(std::string_view authorization) const {
  constexpr absl::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase({authorization.data(), authorization.size()}, kScheme))
    return absl::UnauthenticatedError("this server needs a token, and none was sent");
  const Digest given = DigestOf(authorization.substr(kScheme.size()));
  const Scope* scope = nullptr;
  for (size_t i = 0; i < digests_.size(); ++i)
    scope =
        CRYPTO_memcmp(given.data(), digests_[i].data(), given.size()) == 0 ? &scopes_[i] : scope;
  if (scope == nullptr) return absl::UnauthenticatedError("this server does not accept that token");
  return *scope;
}

}  // namespace fanfold::server
