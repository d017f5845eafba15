// Where the bytes of resident tensors lie: in the device's own memory if it has any.

#ifndef FANFOLD_SERVER_STORE_RESIDENT_MEMORY_H_
#define FANFOLD_SERVER_STORE_RESIDENT_MEMORY_H_

#include "absl/functional/function_ref.h"
#include "kernels/core/buffer_pool.h"
#include "kernels/core/device_memory.h"

namespace fanfold::server {

// Thread-safe. Every copy is waited for.
class ResidentMemory {
 public:
  // `device` is null where kernels work on host memory.
  ResidentMemory(kernels::BufferPool& pool, kernels::DeviceMemory* device)
      : pool_(pool), device_(device) {}

  // It needs no data. A few integers stay on the host, where the compiler may read them as a shape.
  bool BelongsOnDevice(const kernels::Tensor& tensor) const;

  // Memory where a tensor of that dtype and shape belongs.
  absl::StatusOr<kernels::Buffer> Allocate(const kernels::Tensor& tensor) const;

  // At most one of the two is on the device.
  absl::Status Copy(const kernels::Buffer& from, const kernels::Buffer& to, int64_t bytes) const;

  // These show a tensor in order as pieces of host memory, so that one larger than the host's
  // memory can be saved and restored. The first error ends them.
  using Visitor = absl::FunctionRef<absl::Status(std::span<std::byte>)>;
  absl::Status Read(const kernels::Tensor& tensor, Visitor read) const;
  absl::Status Fill(const kernels::Tensor& tensor, Visitor fill) const;

 private:
  kernels::BufferPool& pool_;
  kernels::DeviceMemory* const device_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_STORE_RESIDENT_MEMORY_H_
