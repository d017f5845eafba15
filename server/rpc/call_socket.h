// Call sockets, which serve the runs of a client on this host that waits for each: see
// RegionRequest.open_calls in tensor.proto.
//
// Through gRPC, such a run wakes half a dozen threads in turn. Here one thread reads it and starts
// its kernels, and whichever thread ends the last task writes the reply.

#ifndef FANFOLD_SERVER_RPC_CALL_SOCKET_H_
#define FANFOLD_SERVER_RPC_CALL_SOCKET_H_

#include <atomic>
#include <functional>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/rpc/session.h"
#include "server/runtime/runtime.h"

namespace fanfold::server {

// Thread-safe.
class CallSockets {
 public:
  CallSockets(Runtime& runtime, const SessionContext& context)
      : runtime_(runtime), context_(context) {}
  ~CallSockets() { AwaitEnd(); }

  // Serves a copy of `socket` on a new thread. Call the result once the client has gone or the
  // server stops: it closes the socket and cancels its run, without waiting.
  absl::StatusOr<std::function<void()>> Open(int socket, std::string_view authorization);

  // Waits until the threads and runs of the closed sockets have ended. All must have been closed.
  void AwaitEnd() const;

 private:
  class CallSocket;

  Runtime& runtime_;
  const SessionContext& context_;
  std::atomic<int> sockets_ = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CALL_SOCKET_H_
