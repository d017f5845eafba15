// The socket, beside a gRPC one, over which clients register shared memory and open call sockets.

#ifndef FANFOLD_SERVER_RPC_REGION_LISTENER_H_
#define FANFOLD_SERVER_RPC_REGION_LISTENER_H_

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/fd.h"
#include "server/rpc/call_socket.h"
#include "server/rpc/listener.h"
#include "server/transport/regions.h"

namespace fanfold::server {

// Serves on a thread of its own. Destroying it removes the socket and releases its clients'
// regions.
class RegionListener {
 public:
  // `address` is unix:PATH.
  static absl::StatusOr<std::unique_ptr<RegionListener>> Start(const std::string& address,
                                                               Regions& regions,
                                                               CallSockets& calls);

  RegionListener(std::unique_ptr<Listener> listener, base::Fd wakeup, Regions& regions,
                 CallSockets& calls);
  ~RegionListener();

 private:
  void Serve(const std::stop_token& stop);

  std::unique_ptr<Listener> listener_;
  const base::Fd wakeup_;  // An eventfd, for a new client or the end.
  Regions& regions_;
  CallSockets& calls_;
  absl::Mutex mutex_;
  std::vector<base::Fd> accepted_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_REGION_LISTENER_H_
