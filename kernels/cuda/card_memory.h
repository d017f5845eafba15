// The card's memory: a stream-ordered pool under a budget.

#ifndef FANFOLD_KERNELS_CUDA_CARD_MEMORY_H_
#define FANFOLD_KERNELS_CUDA_CARD_MEMORY_H_

#include <array>
#include <atomic>

#include "kernels/core/device_memory.h"
#include "kernels/cuda/stream.h"

namespace fanfold::kernels::cuda {

// Thread-safe. Each buffer that it returns keeps it alive.
class CardMemory final : public DeviceMemory, public std::enable_shared_from_this<CardMemory> {
 public:
  // The alignment of every allocation. cuBLAS picks its kernels by alignment, so its operands
  // always get this one.
  static constexpr int64_t kAlignment = 256;

  explicit CardMemory(const std::shared_ptr<Context>& context) : context_(context) {}

  // `limit_bytes` is CudaOptions::memory_limit.
  absl::Status Open(int64_t limit_bytes);

  // Allocates memory for work that is queued on `stream` after this call. Release the buffer only
  // once that work has ended.
  absl::StatusOr<Buffer> AllocateOn(CUstream stream, int64_t bytes);

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override;
  absl::Status Upload(std::span<const std::byte> host, std::byte* device) override;
  absl::Status Download(const std::byte* device, std::span<std::byte> host) override;
  absl::StatusOr<double> TimeCopy(const std::byte* from, std::byte* to, int64_t bytes) override;
  Usage usage() const override;

  // Adds the times of a stream's finished batch to the usage.
  absl::Status CountTime(const Stream& stream);

 private:
  absl::Status Charge(int64_t bytes);

  const std::shared_ptr<Context> context_;
  Owned<CUmemoryPool, cuMemPoolDestroy> pool_{context_};
  int64_t limit_ = 0;
  std::atomic<int64_t> used_ = 0;
  std::array<std::atomic<double>, 3> seconds_{};

  // The stream for allocations and frees. It runs no copy or kernel, so waiting for it is brief.
  Owned<CUstream, cuStreamDestroy> allocations_{context_};

  absl::Mutex mutex_;
  Stream copies_ ABSL_GUARDED_BY(mutex_){context_};
};

inline CUdeviceptr AddressOf(const std::byte* device) {
  return reinterpret_cast<CUdeviceptr>(device);
}

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CARD_MEMORY_H_
