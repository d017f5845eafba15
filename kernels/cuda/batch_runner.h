// Runs batches on one stream.

#ifndef FANFOLD_KERNELS_CUDA_BATCH_RUNNER_H_
#define FANFOLD_KERNELS_CUDA_BATCH_RUNNER_H_

#include "kernels/cuda/batch_memory.h"
#include "kernels/cuda/blas.h"

namespace fanfold::kernels::cuda {

// Only one thread may use a runner at a time.
class BatchRunner {
 public:
  BatchRunner(const std::shared_ptr<Context>& context, CardMemory& memory, bool pack)
      : context_(context), memory_(memory), pack_(pack), stream_(context), blas_(context) {}

  absl::Status Open(bool high_priority);

  // Runs the launches and sets each one's status. On return, no work is in flight and the batch's
  // memory is freed.
  void Run(const CudaExecutable& executable, std::vector<Launch*> launches);

 private:
  absl::Status Queue(const CudaExecutable& executable, std::span<Launch* const> launches,
                     const BatchMemory& batch);
  absl::Status QueueSteps(const CudaExecutable& executable, const RunAddresses& addresses);

  const std::shared_ptr<Context> context_;
  CardMemory& memory_;
  const bool pack_;
  Stream stream_;
  Blas blas_;
};

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_BATCH_RUNNER_H_
