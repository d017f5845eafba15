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
// pages cost several times a copy; they count against the limit, and give way when room is needed.
class BufferPool {
 public:
  static constexpr int64_t kAlignment = 64;

  // Bytes of the budget, for memory that the pool did not allocate.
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

  // The bytes are whatever their last user left: overwrite all of them before any is sent.
  // RESOURCE_EXHAUSTED past the limit, at once.
  absl::StatusOr<Buffer> Allocate(int64_t bytes);
  absl::StatusOr<Tensor> AllocateTensor(DType dtype, Shape shape);
  absl::StatusOr<Reservation> Reserve(int64_t bytes);

  // Fails as Allocate would if that many bytes are not free now.
  absl::Status CheckRoom(int64_t bytes) const;

  int64_t limit_bytes() const { return limit_; }
  int64_t used_bytes() const { return held_ - idle_bytes_; }
  int64_t idle_bytes() const { return idle_bytes_; }

 private:
  absl::Status Charge(int64_t bytes);
  absl::Status Refusal(int64_t bytes) const;
  absl::StatusOr<Buffer> AllocatePages(int64_t bytes);
  bool UnmapOneIdle();
  void TrimHeap();

  const int64_t limit_;
  std::atomic<int64_t> held_ = 0;  // In use or idle.
  std::atomic<int64_t> idle_bytes_ = 0;
  std::atomic<int64_t> reserved_ = 0;
  std::atomic<int64_t> most_reserved_ = 0;  // Since the heap was last trimmed.
  absl::Mutex mutex_;
  std::multimap<int64_t, std::byte*> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_BUFFER_POOL_H_
