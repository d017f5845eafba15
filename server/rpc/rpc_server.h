// The listening sockets, and the threads that serve them.

#ifndef FANFOLD_SERVER_RPC_RPC_SERVER_H_
#define FANFOLD_SERVER_RPC_RPC_SERVER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/rounds/jobs.h"
#include "server/runtime/runtime.h"
#include "server/security/tls.h"
#include "server/security/tokens.h"

namespace fanfold::server {

class RpcServer {
 public:
  struct Settings {
    std::vector<std::string> addresses;
    std::optional<Tls> tls;  // Applies to TCP addresses only.
    int socket_mode = 0600;  // The permissions of Unix sockets.
    absl::Duration keepalive;
    int threads = 1;               // Those that the server may keep busy.
    std::optional<Tokens> tokens;  // Empty if clients need none.
  };

  // What the sessions serve. These must outlive the server.
  struct Parts {
    Runtime& runtime;
    Jobs& jobs;
    kernels::BufferPool& pool;
    Regions& regions;
    Metrics& metrics;
  };

  // Serves Runtime, Rounds, health and reflection on each address, and shared memory beside each
  // Unix one.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const Settings& settings,
                                                          const Parts& parts);

  virtual ~RpcServer() = default;

  // The addresses, with each port of 0 replaced by the one that was picked.
  virtual const std::vector<std::string>& addresses() const = 0;

  // Refuses new work, gives what was accepted `timeout` to finish, cancels the rest, and returns
  // once no request is left. Call it before destroying the server.
  virtual void Drain(absl::Duration timeout) = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_RPC_SERVER_H_
