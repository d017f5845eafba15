#include "server/rpc/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstring>
#include <filesystem>
#include <memory>

#include "absl/strings/numbers.h"
#include "base/fd.h"
#include "base/status.h"

namespace fanfold::server {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<AddressList> Resolve(const std::string& address) {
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
  return AddressList(found, freeaddrinfo);
}

bool IsLoopback(const addrinfo& entry) {
  if (entry.ai_family == AF_INET6)
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(entry.ai_addr)->sin6_addr);
  return ntohl(reinterpret_cast<const sockaddr_in*>(entry.ai_addr)->sin_addr.s_addr) >> 24 ==
         IN_LOOPBACKNET;
}

// 0, or the errno that binding gives.
int TryUnix(const std::string& path) {
  const sockaddr_un address = UnixSocketAddress(path);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  const base::Fd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0));
  std::error_code ignored;
  if (std::filesystem::is_socket(path, ignored)) {
    const bool abandoned =
        connect(probe.get(), generic, sizeof(address)) != 0 && errno == ECONNREFUSED;
    return abandoned ? 0 : EADDRINUSE;
  }
  if (bind(probe.get(), generic, sizeof(address)) != 0) return errno == EADDRINUSE ? EEXIST : errno;
  return unlink(path.c_str());
}

// A name may resolve to a family that the host lacks, so one bound address is enough.
int TryTcp(const addrinfo* entry) {
  int error = EADDRNOTAVAIL;
  for (; entry != nullptr; entry = entry->ai_next) {
    const base::Fd probe(socket(entry->ai_family, SOCK_STREAM, 0));
    const int on = 1;
    setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    if (bind(probe.get(), entry->ai_addr, entry->ai_addrlen) == 0) {
      error = 0;
    } else if (errno == EADDRINUSE || errno == EACCES) {
      return errno;
    }
  }
  return error;
}

}  // namespace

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
      return base::Invalid("gRPC would read the %, ? or # in ", base::Quote(address),
                           " as part of a URI");
    return true;
  }
  FANFOLD_ASSIGN_OR_RETURN(const AddressList list, Resolve(address));
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    if (!IsLoopback(*entry)) return false;
  }
  return true;
}

absl::Status CheckBindable(const std::string& address) {
  int error = 0;
  if (const std::optional<std::string> path = UnixPathOf(address)) {
    error = TryUnix(*path);
  } else {
    FANFOLD_ASSIGN_OR_RETURN(const AddressList list, Resolve(address));
    error = TryTcp(list.get());
  }
  return error == 0 ? absl::OkStatus() : absl::ErrnoToStatus(error, "cannot listen on " + address);
}

std::string WithPort(const std::string& address, int port) {
  return UnixPathOf(address) ? address : base::Cat(address.substr(0, address.rfind(':') + 1), port);
}

sockaddr_un UnixSocketAddress(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  return address;
}

}  // namespace fanfold::server
