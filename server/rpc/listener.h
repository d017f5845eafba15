// Listening sockets, and the loop that accepts their connections.
//
// gRPC's own loop is not used: in 1.51 it stops for good the first time that `accept` fails, as it
// does when the process is out of descriptors.

#ifndef FANFOLD_SERVER_RPC_LISTENER_H_
#define FANFOLD_SERVER_RPC_LISTENER_H_

#include <sys/socket.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fd.h"

namespace fanfold::server {

// The listening sockets of one address. The destructor stops it, and removes a Unix socket's file.
class Listener {
 public:
  // Listens on HOST:PORT or unix:PATH, replacing a socket that a dead server left at PATH.
  // Connections wait in the kernel's backlog until Start. `type` applies only to a Unix socket.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(const std::string& address,
                                                        int type = SOCK_STREAM);
  ~Listener();

  // The address, with a port of 0 replaced by the one that was picked.
  const std::string& address() const { return address_; }

  // Passes each connection, which is non-blocking, to `serve` on a thread of the listener's.
  // Connections wait in the backlog while the process has only `spare_descriptors` left.
  void Start(int spare_descriptors, std::function<void(base::Fd)> serve);

  // Stops accepting, and joins the thread.
  void Stop();

  // Shuts down the accepted connections that are still open, whoever owns them. Call it after Stop.
  void ShutDownConnections() const;

 private:
  Listener(std::string address, std::vector<base::Fd> sockets)
      : address_(std::move(address)), sockets_(std::move(sockets)) {}

  void AcceptUntilShutdown(int spare_descriptors, const std::function<void(base::Fd)>& serve);

  const std::string address_;
  const std::vector<base::Fd> sockets_;
  std::map<int, ino_t> accepted_;  // By descriptor, the inode of its latest connection.
  std::jthread thread_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_LISTENER_H_
