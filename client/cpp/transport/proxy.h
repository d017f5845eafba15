// Which HTTP proxy the environment sets for a host. The client decides this, and not gRPC, which
// would send loopback to the proxy, and would not say that a failure was the proxy's. The Python
// client's proxy.py follows the same rules.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_PROXY_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_PROXY_H_

#include <string>

namespace fanfold::internal {

struct Proxy {
  // http://HOST:PORT, with no user or password. Empty for a direct connection.
  std::string url;

  // The value of Proxy-Authorization, or empty.
  std::string authorization;

  // What to add to the message of a failure to connect, or empty.
  std::string note;
};

// `host` is an Address::host.
Proxy ProxyFor(const std::string& host);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_PROXY_H_
