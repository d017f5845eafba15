// The TLS settings of lanes, made from the same PEM text as gRPC's.

#ifndef FANFOLD_BASE_LANES_TLS_CONTEXT_H_
#define FANFOLD_BASE_LANES_TLS_CONTEXT_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace asio::ssl {
class context;
}

namespace fanfold::lanes {

// Null means no TLS.
using TlsContext = std::shared_ptr<asio::ssl::context>;

struct TlsPem {
  std::string certificates, key;  // This end's own. A client may have none.

  // Those who vouch for the other end. With none, a client trusts the system's authorities, and a
  // server asks for no certificate.
  std::string authorities;
};

absl::StatusOr<TlsContext> MakeServerTls(const TlsPem& pem);
absl::StatusOr<TlsContext> MakeClientTls(const TlsPem& pem);

}  // namespace fanfold::lanes

#endif  // FANFOLD_BASE_LANES_TLS_CONTEXT_H_
