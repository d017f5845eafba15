// The one memory budget, and the source of every tensor's bytes.

#ifndef FANFOLD_KERNELS_CORE_BUFFER_POOL_H_
#define FANFOLD_KERNELS_CORE_BUFFER_POOL_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/core/tensor.h"

namespace fanfold::kernels {

// Thread-safe, and must outlive what it hands out. Large buffers are kept for reuse, since fresh
// pages cost several times as much as a copy. Those idle buffers count against the limit, and are
// freed when room is needed.
class BufferPool {
 public:
  static constexpr int64_t kAlignment = 64;

  // Holds bytes of the budget for memory that the pool did not allocate.
  class Reservation {
   public:
    Reservation() = default;
    Reservation(Reservation&& other) noexcept { *this = std::move(other); }
    Reservation& operator=(Reservation&& other) noexcept;
    ~Reservation();

   private:
    friend class BufferPool;
    BufferPool* pool_ = nullptr;
    int64_t bytes_ = 0;
  };

  explicit BufferPool(int64_t limit_bytes) : limit_(limit_bytes) {}
  ~BufferPool();

  // The memory holds whatever its last user left, so overwrite all of it before any is sent. Past
  // the limit, these fail with RESOURCE_EXHAUSTED and do not wait.
  absl::StatusOr<Buffer> Allocate(int64_t bytes);
  absl::StatusOr<Tensor> AllocateTensor(DType dtype, Shape shape);
  absl::StatusOr<Reservation> Reserve(int64_t bytes);

  // As Allocate, but before it maps new pages it frees as many idle ones, if much is idle. It suits
  // tensors that are large beside all else, whose many sizes would each keep their own buffers.
  absl::StatusOr<Buffer> AllocateInsteadOfIdle(int64_t bytes);

  // Fails as Allocate would if that many bytes are not free now.
  absl::Status CheckRoom(int64_t bytes) const;

  int64_t limit_bytes() const { return limit_; }
  int64_t used_bytes() const { return held_ - idle_bytes_; }
  int64_t idle_bytes() const { return idle_bytes_; }

 private:
  absl::Status Charge(int64_t bytes);
  absl::Status Refusal(int64_t bytes) const;
  absl::StatusOr<Buffer> AllocatePages(int64_t bytes, bool instead_of_idle);
  bool UnmapOneIdle();
  void TrimHeap();

  const int64_t limit_;
  std::atomic<int64_t> held_ = 0;  // The bytes in use or idle.
  std::atomic<int64_t> idle_bytes_ = 0;
  std::atomic<int64_t> reserved_ = 0;
  std::atomic<int64_t> most_reserved_ = 0;  // The peak of reserved_ since the last TrimHeap.
  absl::Mutex mutex_;
  std::multimap<int64_t, std::byte*> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_BUFFER_POOL_H_
