// The blocks, barriers and shuffles behind HostKernel.

#ifndef FANFOLD_TESTS_KERNELS_CUDA_HOST_GRID_H_
#define FANFOLD_TESTS_KERNELS_CUDA_HOST_GRID_H_

#include <cstdint>

#include "absl/status/status.h"
#include "tests/kernels/cuda/host_thread.h"

namespace fanfold::kernels::test {

// Thread-safe: grids take turns.
absl::Status RunGrid(HostEntry entry, uint32_t blocks, const void* parameter);

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_CUDA_HOST_GRID_H_
