// Fixed programs that between them use every kernel skeleton of the GPU, and cuBLAS in each dtype.

#ifndef FANFOLD_SERVER_DEVICE_SAMPLES_H_
#define FANFOLD_SERVER_DEVICE_SAMPLES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/core/buffer_pool.h"
#include "kernels/core/program.h"

namespace fanfold::server {

struct Sample {
  // An input whose elements are spread evenly from `low` up to `high`.
  struct Operand {
    std::string name;
    DType dtype;
    kernels::Shape shape;
    double low = -1, high = 1;
  };

  // The elements are the same in every process.
  absl::StatusOr<std::vector<kernels::Input>> MakeInputs(kernels::BufferPool& pool) const;

  std::string name;
  std::vector<Operand> operands;
  kernels::Program program;
};

// The least size at which the samples still take the paths of large tensors.
inline constexpr int64_t kSmallestSampleBytes = 64 << 10;

// A sample's largest tensors take about `bytes` each, and all its tensors under 8 times that.
std::vector<Sample> Samples(int64_t bytes);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_DEVICE_SAMPLES_H_
