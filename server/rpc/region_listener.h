// The socket, beside a gRPC one, over which clients register shared memory.

#ifndef FANFOLD_SERVER_RPC_REGION_LISTENER_H_
#define FANFOLD_SERVER_RPC_REGION_LISTENER_H_

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "base/fd.h"
#include "server/shm/regions.h"

namespace fanfold::server {

// Serves on a thread of its own. Destroying it removes the socket and releases its clients'
// regions.
class RegionListener {
 public:
  // Replaces a socket that a dead server left at `path`.
  static absl::StatusOr<std::unique_ptr<RegionListener>> Start(const std::string& path,
                                                               Regions& regions);

  RegionListener(std::string path, base::Fd listener, Regions& regions);
  ~RegionListener();

 private:
  void Serve();

  const std::string path_;
  const base::Fd listener_;
  Regions& regions_;
  std::jthread thread_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_REGION_LISTENER_H_
