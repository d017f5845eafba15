// An NVIDIA GPU. Its code is a module that is loaded on demand, so a program that uses this header
// starts without CUDA.

#ifndef FANFOLD_KERNELS_CUDA_CUDA_DEVICE_H_
#define FANFOLD_KERNELS_CUDA_CUDA_DEVICE_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/core/device.h"

namespace fanfold::kernels {

struct CudaOptions {
  // For resident tensors and batches in progress. 0 takes nine tenths of what is free.
  int64_t memory_limit = 0;

  // Off, each tensor has an allocation and a copy of its own, so that a sanitizer sees overruns.
  bool pack = true;

  // Called once, on any thread, when Health stops being OK. It must not block.
  std::function<void()> on_lost;
};

// The first card that CUDA_VISIBLE_DEVICES leaves, or the reason why there is none to use.
// Destroying the device waits for the batches in progress.
absl::StatusOr<std::unique_ptr<Device>> LoadCudaDevice(const CudaOptions& options);

// All that libfanfold_cuda.so exports, as the symbol kCudaModuleSymbol. Only `version` may be read
// before it is found to match.
struct CudaModule {
  const char* version;
  absl::StatusOr<std::unique_ptr<Device>> (*open)(const CudaOptions&);
};
inline constexpr const char* kCudaModuleSymbol = "fanfold_cuda_module";

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CUDA_CUDA_DEVICE_H_
