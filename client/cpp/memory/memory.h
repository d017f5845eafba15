// A client's pools of memory for large results, and for the staging copies that a server maps.

#ifndef FANFOLD_CLIENT_CPP_MEMORY_MEMORY_H_
#define FANFOLD_CLIENT_CPP_MEMORY_MEMORY_H_

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "client/cpp/memory/pool.h"
#include "fanfold/tensor.h"

namespace fanfold::internal {

// Thread-safe.
class Memory {
 public:
  // Shared regions count against the server's memory limit, so staging gets only a part of it.
  explicit Memory(size_t server_limit);

  // Returns an uninitialized tensor. A large one lies in a pooled private region, so writing it
  // takes no page faults.
  Tensor Allocate(DType dtype, Shape shape);
  Tensor Copy(const Tensor& tensor);

  Pool& regions() { return *regions_; }

  // The shared region that already holds the tensor, if a server can use it there; otherwise null.
  std::shared_ptr<Region> RegionOf(const Tensor& tensor);

  // Only the server can work out the size of a result. So the client remembers, by a hash of the
  // request, how much output space it needed last time. A wrong figure costs only speed.
  std::optional<size_t> RecallOutputSpace(size_t hash);
  void RememberOutputSpace(size_t hash, size_t size);

  // Frees the regions that have been idle since before `time`.
  void Trim(Clock::time_point time);

 private:
  const std::shared_ptr<Pool> buffers_;
  const std::shared_ptr<Pool> regions_;
  std::mutex mutex_;
  std::unordered_map<size_t, size_t> output_spaces_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_MEMORY_MEMORY_H_
