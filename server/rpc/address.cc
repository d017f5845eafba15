#include "server/rpc/address.h"

#include <netdb.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/numbers.h"
#include "base/status.h"

namespace fanfold::server {

bool IpAddress::is_wildcard() const {
  return family() == AF_INET6 ? IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr)
                              : v4.sin_addr.s_addr == INADDR_ANY;
}

bool IpAddress::is_loopback() const {
  return family() == AF_INET6 ? IN6_IS_ADDR_LOOPBACK(&v6.sin6_addr)
                              : ntohl(v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

absl::StatusOr<std::vector<IpAddress>> Resolve(const std::string& address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == 0 || colon == std::string::npos ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port > 65535) {
    return base::Invalid(base::Quote(address), " is not HOST:PORT or unix:PATH");
  }
  const std::string host =
      address[0] == '[' ? address.substr(1, colon - 2) : address.substr(0, colon);
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), base::Cat(port).c_str(), &hints, &found);
      error != 0) {
    return base::Invalid(base::Quote(address), ": ", gai_strerror(error));
  }
  std::vector<IpAddress> resolved;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    const auto same = [entry](const IpAddress& other) {
      return std::memcmp(&other, entry->ai_addr, entry->ai_addrlen) == 0;
    };
    if (std::ranges::none_of(resolved, same))
      std::memcpy(&resolved.emplace_back(), entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return resolved;
}

std::optional<std::string> UnixPathOf(const std::string& address) {
  if (!address.starts_with("unix:")) return std::nullopt;
  return address.substr(address.starts_with("unix:///") ? 7 : 5);
}

absl::StatusOr<bool> IsLocalAddress(const std::string& address) {
  if (const std::optional<std::string> path = UnixPathOf(address)) {
    constexpr size_t kLongest = sizeof(sockaddr_un::sun_path) - sizeof(".shm");
    if (path->empty() || path->size() > kLongest)
      return base::Invalid("the path of ", base::Quote(address), " must be 1 to ", kLongest,
                           " bytes");
    if (path->find_first_of("%?#") != std::string::npos)
      return base::Invalid("a gRPC client would read the %, ? or # in ", base::Quote(address),
                           " as part of a URI");
    return true;
  }
  FANFOLD_ASSIGN_OR_RETURN(const std::vector<IpAddress> resolved, Resolve(address));
  return std::ranges::all_of(resolved, [](const IpAddress& each) { return each.is_loopback(); });
}

std::string WithPort(const std::string& address, int port) {
  return UnixPathOf(address) ? address : base::Cat(address.substr(0, address.rfind(':') + 1), port);
}

}  // namespace fanfold::server
