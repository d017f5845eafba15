// The CUDA device. Its code is a module that is loaded on demand, so a program that uses this
// header starts without CUDA.

#ifndef FANFOLD_KERNELS_CUDA_CUDA_DEVICE_H_
#define FANFOLD_KERNELS_CUDA_CUDA_DEVICE_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/core/device.h"

namespace fanfold::kernels {

struct CudaOptions {
  // The budget for resident tensors and batches in progress. 0 takes nine tenths of the free
  // memory.
  int64_t memory_limit = 0;

  // Whether a batch's tensors share one allocation. If not, each has its own allocation and copy,
  // so that a sanitizer sees overruns.
  bool pack = true;

  // The most threads that compile one plan's kernels.
  int compile_threads = 2;

  // Called once, on any thread, when Health stops being OK. It must not block.
  std::function<void()> on_lost;
};

// Opens the first card that CUDA_VISIBLE_DEVICES leaves, or returns the reason why none is usable.
// No kernel has run yet, so the card may still compute wrongly.
// Destroying the device waits for the batches in progress.
absl::StatusOr<std::unique_ptr<Device>> LoadCudaDevice(const CudaOptions& options);

// The only export of libfanfold_cuda.so, under the name kCudaModuleSymbol. Read no other field
// until `version` is found to match.
struct CudaModule {
  const char* version;
  absl::StatusOr<std::unique_ptr<Device>> (*open)(const CudaOptions&);
};
inline constexpr const char* kCudaModuleSymbol = "fanfold_cuda_module";

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CUDA_CUDA_DEVICE_H_
