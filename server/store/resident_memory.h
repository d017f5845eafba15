// Allocates and copies the bytes of resident tensors, which are in the device's memory if it has
// any.

#ifndef FANFOLD_SERVER_STORE_RESIDENT_MEMORY_H_
#define FANFOLD_SERVER_STORE_RESIDENT_MEMORY_H_

#include "absl/functional/function_ref.h"
#include "kernels/core/buffer_pool.h"
#include "kernels/core/device_memory.h"

namespace fanfold::server {

// Thread-safe. Each copy blocks until it is complete.
class ResidentMemory {
 public:
  // `device` is null where kernels work on host memory.
  ResidentMemory(kernels::BufferPool& pool, kernels::DeviceMemory* device)
      : pool_(pool), device_(device) {}

  // Whether the tensor is kept on the device. A small integer tensor stays on the host, where the
  // compiler may read it as a shape. Only the dtype and shape are used.
  bool BelongsOnDevice(const kernels::Tensor& tensor) const;

  // Allocates for a tensor of that dtype and shape, on the device if it belongs there.
  absl::StatusOr<kernels::Buffer> Allocate(const kernels::Tensor& tensor) const;

  // At most one of `from` and `to` may be on the device.
  absl::Status Copy(const kernels::Buffer& from, const kernels::Buffer& to, int64_t bytes) const;

  // These visit a tensor's bytes in order, as pieces of host memory, so that a tensor larger than
  // the host's memory can be saved and restored. They stop at the visitor's first error.
  using Visitor = absl::FunctionRef<absl::Status(std::span<std::byte>)>;
  absl::Status Read(const kernels::Tensor& tensor, Visitor read) const;
  absl::Status Fill(const kernels::Tensor& tensor, Visitor fill) const;

 private:
  kernels::BufferPool& pool_;
  kernels::DeviceMemory* const device_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_STORE_RESIDENT_MEMORY_H_
