// The addresses that the server listens on.

#ifndef FANFOLD_SERVER_RPC_ADDRESS_H_
#define FANFOLD_SERVER_RPC_ADDRESS_H_

#include <sys/un.h>

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace fanfold::server {

// The PATH of "unix:PATH" or "unix:///PATH".
std::optional<std::string> UnixPathOf(const std::string& address);

// Whether only this host can reach it. Fails if it is neither HOST:PORT nor a usable unix:PATH.
absl::StatusOr<bool> IsLocalAddress(const std::string& address);

// Fails, with the reason, if the address cannot be bound. gRPC gives none, and would take a Unix
// socket's path from a live server.
absl::Status CheckBindable(const std::string& address);

// `address` with the port that it was given for a 0.
std::string WithPort(const std::string& address, int port);

// Requires a path that IsLocalAddress accepts.
sockaddr_un UnixSocketAddress(const std::string& path);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_ADDRESS_H_
