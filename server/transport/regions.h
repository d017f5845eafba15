// Clients' memory, mapped into the server. tensor.proto gives the protocol.

#ifndef FANFOLD_SERVER_TRANSPORT_REGIONS_H_
#define FANFOLD_SERVER_TRANSPORT_REGIONS_H_

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/core/buffer_pool.h"
#include "server/transport/shm_pipe.h"

namespace fanfold::server {

// Thread-safe. A client can write to its region at any time, so nothing that steers memory access
// may be read from one twice.
class Regions {
 public:
  explicit Regions(kernels::BufferPool& pool) : pool_(pool) {}

  // Maps a memfd that cannot shrink, so that no access can fault. Returns its token.
  absl::StatusOr<std::string> Attach(int fd);

  // The same for the memory of a ShmPipe, whose constructor describes `signal`.
  absl::StatusOr<std::string> AttachPipe(int fd, std::function<void()> signal);

  // The mapping lasts until the buffers from Find are gone too.
  void Release(const std::string& token);

  absl::StatusOr<kernels::Buffer> Find(const std::string& token, uint64_t offset,
                                       uint64_t length) const;

  absl::StatusOr<std::shared_ptr<ShmPipe>> FindPipe(const std::string& token) const;

  int64_t count() const;

 private:
  struct Mapping;

  kernels::BufferPool& pool_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Mapping>> mappings_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, std::shared_ptr<ShmPipe>> pipes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_REGIONS_H_
