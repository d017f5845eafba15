// The certificates and key of the TCP listeners.

#ifndef FANFOLD_SERVER_SECURITY_TLS_H_
#define FANFOLD_SERVER_SECURITY_TLS_H_

#include <string>

#include "absl/status/statusor.h"

namespace fanfold::server {

// The contents of the TLS files, as PEM text.
struct Tls {
  std::string certificates, key;
  std::string client_authorities;  // If not empty, a client needs a certificate from one of them.
};

// Reads and checks the files, since gRPC would say only that it cannot listen. An error names the
// flag. `client_ca_path` may be empty.
absl::StatusOr<Tls> LoadTls(const std::string& cert_path, const std::string& key_path,
                            const std::string& client_ca_path);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_SECURITY_TLS_H_
