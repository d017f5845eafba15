// cuBLAS on one stream.

#ifndef FANFOLD_KERNELS_CUDA_BLAS_H_
#define FANFOLD_KERNELS_CUDA_BLAS_H_

#include <cublas_v2.h>

#include <span>

#include "kernels/cuda/context.h"
#include "kernels/cuda/gemm_plan.h"

namespace fanfold::kernels::cuda {

// Only one thread may use it at a time. cuBLAS's results repeat only if each stream has its own
// handle and workspace.
class Blas {
 public:
  explicit Blas(const std::shared_ptr<Context>& context) : workspace_(context), context_(context) {}
  ~Blas();

  absl::Status Open(CUstream stream);

  // Queues the product, given the address of each slot.
  absl::Status Multiply(const GemmPlan& gemm, std::span<const uint64_t> slots);

 private:
  Owned<CUdeviceptr, cuMemFree> workspace_;
  const std::shared_ptr<Context> context_;
  cublasHandle_t handle_ = nullptr;
};

// Such as "cuBLAS 13.1".
absl::StatusOr<std::string> BlasVersion();

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_BLAS_H_
