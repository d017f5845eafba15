#include "server/rpc/listener.h"

#include <fcntl.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <filesystem>

#include "absl/time/clock.h"
#include "base/status.h"
#include "server/rpc/address.h"

namespace fanfold::server {
namespace {

constexpr absl::Duration kRetryInterval = absl::Milliseconds(10);
constexpr absl::Duration kWarningInterval = absl::Minutes(1);

int64_t DescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int64_t>(limit.rlim_cur);
}

// A new descriptor takes the lowest free number, so the highest numbers stay spare.
bool HasRoomForConnection(const base::Fd& socket, int spare_descriptors) {
  const base::Fd lowest_free(fcntl(socket.get(), F_DUPFD_CLOEXEC, 0));
  return lowest_free.valid() && lowest_free.get() < DescriptorLimit() - spare_descriptors;
}

// Returns a socket's inode, or 0 on failure. Unlike a descriptor's number, it is not soon reused.
ino_t InodeOf(const base::Fd& socket) {
  struct stat status {};
  return fstat(socket.get(), &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

// Returns 0, or the errno of a failure. So do the three ListenOn functions.
int BindAndListen(const base::Fd& socket, const void* address, socklen_t size) {
  const int backlog = std::numeric_limits<int>::max();  // Lowered to net.core.somaxconn.
  const bool listening = socket.valid() &&
                         bind(socket.get(), static_cast<const sockaddr*>(address), size) == 0 &&
                         listen(socket.get(), backlog) == 0;
  return listening ? 0 : errno;
}

base::Fd NewSocket(int family, int type) {
  return base::Fd(socket(family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

// Adds a Unix socket to `sockets`.
int ListenOnPath(const std::string& path, int type, std::vector<base::Fd>& sockets) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  if (std::error_code ignored; std::filesystem::is_socket(path, ignored)) {
    const base::Fd probe = NewSocket(AF_UNIX, type);
    if (connect(probe.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0 ||
        errno != ECONNREFUSED)
      return EADDRINUSE;
    unlink(path.c_str());
  }
  const int error =
      BindAndListen(sockets.emplace_back(NewSocket(AF_UNIX, type)), &address, sizeof(address));
  return error == EADDRINUSE ? EEXIST : error;
}

// Adds a TCP socket to `sockets`, and replaces a `port` of 0 with the one that was picked.
int ListenOnIp(IpAddress address, int& port, std::vector<base::Fd>& sockets) {
  base::Fd socket = NewSocket(address.family(), SOCK_STREAM);
  if (!socket.valid()) return errno;
  const int on = 1, off = 0;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  if (address.family() == AF_INET6)
    setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  address.set_port(port);
  socklen_t size = sizeof(address);
  if (const int error = BindAndListen(socket, &address, size); error != 0) return error;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  port = address.port();
  sockets.push_back(std::move(socket));
  return 0;
}

// Listens on every address that a host's name resolves to. One success is enough, since some may be
// of a family that this host lacks.
int ListenOnHost(std::vector<IpAddress> addresses, int& port, std::vector<base::Fd>& sockets) {
  // 0.0.0.0 and [::] each mean both families. IPv6's socket serves both, where there is one.
  const bool wildcard = addresses.front().is_wildcard();
  if (wildcard) addresses = {IpAddress::Wildcard(AF_INET6), IpAddress::Wildcard(AF_INET)};
  int error = 0;
  for (const IpAddress& address : addresses) {
    error = ListenOnIp(address, port, sockets);
    if (error == EADDRINUSE || error == EACCES || (wildcard && error == 0)) return error;
  }
  return sockets.empty() ? error : 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(const std::string& address, int type) {
  std::vector<base::Fd> sockets;
  int port = 0, error = 0;
  if (const std::optional<std::string> path = UnixPathOf(address)) {
    error = ListenOnPath(*path, type, sockets);
  } else {
    FANFOLD_ASSIGN_OR_RETURN(const std::vector<IpAddress> resolved, Resolve(address));
    port = resolved.front().port();
    error = ListenOnHost(resolved, port, sockets);
  }
  if (error != 0) return absl::ErrnoToStatus(error, "cannot listen on " + address);
  return std::unique_ptr<Listener>(new Listener(WithPort(address, port), std::move(sockets)));
}

Listener::~Listener() {
  if (const auto path = UnixPathOf(address_)) unlink(path->c_str());
  Stop();
}

void Listener::Stop() {
  for (const base::Fd& socket : sockets_) shutdown(socket.get(), SHUT_RDWR);
  if (thread_.joinable()) thread_.join();
}

void Listener::ShutDownConnections() const {
  for (const auto& [descriptor, inode] : accepted_) {
    // The descriptor is duplicated first, since its owner may close it at any moment.
    const base::Fd connection(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
    if (InodeOf(connection) == inode) shutdown(connection.get(), SHUT_RDWR);
  }
}

void Listener::Start(int spare_descriptors, std::function<void(base::Fd)> serve) {
  thread_ = std::jthread([this, spare_descriptors, serve = std::move(serve)] {
    AcceptUntilShutdown(spare_descriptors, serve);
  });
}

void Listener::AcceptUntilShutdown(int spare_descriptors,
                                   const std::function<void(base::Fd)>& serve) {
  std::vector<pollfd> polled;
  polled.reserve(sockets_.size());
  for (const base::Fd& socket : sockets_) polled.push_back({socket.get(), POLLIN});
  absl::Time next_warning = absl::InfinitePast();
  while (true) {
    if (poll(polled.data(), polled.size(), -1) < 0) continue;
    for (size_t i = 0; i < polled.size(); ++i) {
      if ((polled[i].revents & POLLHUP) != 0) return;
      if (polled[i].revents == 0) continue;
      if (HasRoomForConnection(sockets_[i], spare_descriptors)) {
        base::Fd connection(accept4(polled[i].fd, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
        if (connection.valid()) {
          accepted_[connection.get()] = InodeOf(connection);
          serve(std::move(connection));
          continue;
        }
      } else if (absl::Now() >= next_warning) {
        next_warning = absl::Now() + kWarningInterval;
        spdlog::warn(
            "new connections to {} wait until others close: the process may have {} descriptors "
            "open, which ulimit -Hn raises",
            address_, DescriptorLimit());
      }
      absl::SleepFor(kRetryInterval);
    }
  }
}

}  // namespace fanfold::server
