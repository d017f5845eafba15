// The addresses that the server listens on.

#ifndef FANFOLD_SERVER_RPC_ADDRESS_H_
#define FANFOLD_SERVER_RPC_ADDRESS_H_

#include <netinet/in.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace fanfold::server {

// An address and port of either family. Socket calls take a pointer to it.
union IpAddress {
  static IpAddress Wildcard(sa_family_t family) { return {.v6 = {.sin6_family = family}}; }

  // Both structures begin with the family and the port.
  int family() const { return v6.sin6_family; }
  int port() const { return ntohs(v6.sin6_port); }
  void set_port(int port) { v6.sin6_port = htons(port); }

  bool is_wildcard() const;
  bool is_loopback() const;

  sockaddr_in6 v6;
  sockaddr_in v4;
};

// Returns the distinct addresses of HOST:PORT, of which there is at least one.
absl::StatusOr<std::vector<IpAddress>> Resolve(const std::string& address);

// The PATH of "unix:PATH" or "unix:///PATH".
std::optional<std::string> UnixPathOf(const std::string& address);

// Whether only this host can reach `address`. Fails unless it is HOST:PORT or a usable unix:PATH.
absl::StatusOr<bool> IsLocalAddress(const std::string& address);

// Returns `address` with its port replaced. A Unix address is returned unchanged.
std::string WithPort(const std::string& address, int port);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_ADDRESS_H_
