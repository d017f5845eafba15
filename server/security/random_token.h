// Secrets that the server hands out, by which a client later names what is its own.

#ifndef FANFOLD_SERVER_SECURITY_RANDOM_TOKEN_H_
#define FANFOLD_SERVER_SECURITY_RANDOM_TOKEN_H_

#include <sys/random.h>

#include <string>

#include "absl/status/statusor.h"

namespace fanfold::server {

// Bytes from the kernel's generator, at most 256.
inline absl::StatusOr<std::string> RandomToken(size_t size) {
  std::string token(size, '\0');
  if (getentropy(token.data(), size) != 0) return absl::ErrnoToStatus(errno, "no random token");
  return token;
}

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_SECURITY_RANDOM_TOKEN_H_
