// The listening sockets, and the threads that serve them.

#ifndef FANFOLD_SERVER_RPC_RPC_SERVER_H_
#define FANFOLD_SERVER_RPC_RPC_SERVER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/rpc/services.h"

namespace fanfold::server {

class RpcServer {
 public:
  // Serves Runtime, health and reflection on each address, and shared memory beside each Unix one.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const std::vector<std::string>& addresses,
                                                          Services& services);

  virtual ~RpcServer() = default;

  // With the ports that were picked.
  virtual const std::vector<std::string>& addresses() const = 0;

  // Refuses new work, gives what was accepted `timeout` to finish, cancels the rest, and returns
  // once no request is left. Call it before destroying the server.
  virtual void Drain(absl::Duration timeout) = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_RPC_SERVER_H_
