// Runs a launch's CUDA source on the host, with a fiber for each thread of a block.

#ifndef FANFOLD_TESTS_KERNELS_CUDA_HOST_KERNEL_H_
#define FANFOLD_TESTS_KERNELS_CUDA_HOST_KERNEL_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace fanfold::kernels::test {

// Thread-safe. Device addresses are host addresses. Blocks, and the threads between two barriers,
// run in changing orders, so that a race shows. A misaligned access traps.
class HostKernel {
 public:
  // Compiles the source, unless the build folder already holds the result. It is never unloaded.
  static absl::StatusOr<const HostKernel*> Load(const std::string& source);

  // Runs to the end, in blocks of cuda::kBlockThreads. It is an error if a barrier or a shuffle is
  // not reached by all the threads that it involves.
  absl::Status Run(uint32_t blocks, const void* parameter) const;

  size_t parameter_bytes() const { return parameter_bytes_; }

 private:
  void* entry_ = nullptr;
  size_t parameter_bytes_ = 0;
};

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_CUDA_HOST_KERNEL_H_
