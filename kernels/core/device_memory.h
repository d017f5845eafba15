// A device's own memory, which the host cannot read.

#ifndef FANFOLD_KERNELS_CORE_DEVICE_MEMORY_H_
#define FANFOLD_KERNELS_CORE_DEVICE_MEMORY_H_

#include <functional>

#include "absl/status/statusor.h"
#include "kernels/core/tensor.h"

namespace fanfold::kernels {

// Thread-safe.
class DeviceMemory {
 public:
  // The deleter of every Buffer from Allocate. OnDevice recognizes such a buffer by this type.
  struct Release {
    void operator()(std::byte* bytes) const { free(bytes); }
    std::function<void(std::byte*)> free;
  };

  struct Usage {
    int64_t used_bytes = 0, idle_bytes = 0, limit_bytes = 0;

    // The time that batches have spent, by the device's clock. Overlapping batches each count in
    // full.
    double upload_seconds = 0, compute_seconds = 0, download_seconds = 0;
  };

  virtual ~DeviceMemory() = default;

  // Requires more than 0 bytes. Past the limit, it fails with RESOURCE_EXHAUSTED and does not wait.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes) = 0;

  // These return once the bytes have arrived.
  virtual absl::Status Upload(std::span<const std::byte> host, std::byte* device) = 0;
  virtual absl::Status Download(const std::byte* device, std::span<std::byte> host) = 0;

  // Copies within the device, and returns the seconds that this took by the device's clock.
  virtual absl::StatusOr<double> TimeCopy(const std::byte* from, std::byte* to, int64_t bytes) = 0;

  virtual Usage usage() const = 0;
};

inline bool OnDevice(const Buffer& buffer) {
  return std::get_deleter<DeviceMemory::Release>(buffer) != nullptr;
}

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_DEVICE_MEMORY_H_
