// Targets as people type them. The Python client's address.py follows the same rules, and both are
// tested against tests/client/targets.json.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_ADDRESS_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_ADDRESS_H_

#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace fanfold::internal {

struct Address {
  // What messages and a job's list of servers call the target: HOST:PORT, grpcs://HOST:PORT,
  // unix:PATH, or one of gRPC's own names as it was given.
  std::string name;

  // The name that gRPC dials.
  std::string uri;

  // The host, without brackets. Empty for a socket's path or abstract name.
  std::string host;

  // 0 unless the target is HOST:PORT, with or without a scheme.
  int port = 0;

  // Empty unless the target is a Unix socket in the file system.
  std::string path;

  // Whether the scheme asks for TLS.
  bool tls = false;
};

// Throws Error if `target` is not an address.
Address ParseAddress(const std::string& target);

// The IP address and the port in a ClientContext::peer(), such as "ipv6:%5B::1%5D:50051".
std::optional<std::pair<std::string, int>> ParsePeer(std::string_view peer);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_ADDRESS_H_
