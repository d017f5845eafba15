#include "kernels/cuda/blas.h"

namespace fanfold::kernels::cuda {

static absl::Status CallStatus(cublasStatus_t result, const char* function) {
  if (result == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return {result == CUBLAS_STATUS_ALLOC_FAILED ? absl::StatusCode::kResourceExhausted
                                               : absl::StatusCode::kInternal,
          base::Cat(function, " failed: ", cublasGetStatusString(result))};
}

namespace {

constexpr size_t kBlasWorkspaceBytes = 32 << 20;

cudaDataType TypeOf(const GemmPlan::Matrix& matrix) {
  if (matrix.dtype == DType::kFloat16) return CUDA_R_16F;
  if (matrix.dtype == DType::kBFloat16) return CUDA_R_16BF;
  return matrix.dtype == DType::kFloat32 ? CUDA_R_32F : CUDA_R_64F;
}

cublasOperation_t OperationOf(const GemmPlan::Matrix& matrix) {
  return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// Returns a pointer to `kValue` in the type that a product is accumulated in.
template <int kValue>
const void* Scale(cublasComputeType_t compute) {
  static constexpr float kFloat = kValue;
  static constexpr double kDouble = kValue;
  return compute == CUBLAS_COMPUTE_64F ? static_cast<const void*>(&kDouble) : &kFloat;
}

}  // namespace

Blas::~Blas() {
  if (handle_ != nullptr && context_->Enter().ok())
    context_->FailDeviceOnError(FANFOLD_CUDA(cublasDestroy, handle_)).IgnoreError();
}

absl::Status Blas::Open(CUstream stream) {
  FANFOLD_TRY_CUDA(cuMemAlloc, workspace_.out(), kBlasWorkspaceBytes);
  FANFOLD_TRY_CUDA(cublasCreate, &handle_);
  // The stream is set first, since setting it resets the workspace.
  FANFOLD_TRY_CUDA(cublasSetStream, handle_, stream);
  FANFOLD_TRY_CUDA(cublasSetWorkspace, handle_, reinterpret_cast<void*>(workspace_.get()),
                   kBlasWorkspaceBytes);
  // This adds one flag to the default mode, which never uses TF32.
  return FANFOLD_CUDA(cublasSetMathMode, handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
}

// cuBLAS is column-major, so a row-major c = a b is computed as c^T = b^T a^T.
absl::Status Blas::Multiply(const GemmPlan& gemm, std::span<const uint64_t> slots) {
  const auto& [m, n, k, count, calls, a, b, c] = gemm;
  const cublasComputeType_t compute =
      a.dtype == DType::kFloat64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
  for (int64_t call = 0; call < ElementCount(calls); ++call) {
    const auto at = [&](const GemmPlan::Matrix& matrix) {
      const int64_t offset = matrix.offset + OffsetOf(call, gemm.calls, matrix.call_strides);
      return reinterpret_cast<void*>(slots[matrix.slot] + offset * ElementBytes(matrix.dtype));
    };
    FANFOLD_TRY_CUDA(cublasGemmStridedBatchedEx_64, handle_, OperationOf(b), OperationOf(a), n, m,
                     k, Scale<1>(compute), at(b), TypeOf(b), b.leading, b.stride, at(a), TypeOf(a),
                     a.leading, a.stride, Scale<0>(compute), at(c), TypeOf(c), c.leading, c.stride,
                     count, compute, CUBLAS_GEMM_DEFAULT);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> BlasVersion() {
  int major = 0, minor = 0;
  FANFOLD_TRY_CUDA(cublasGetProperty, MAJOR_VERSION, &major);
  FANFOLD_TRY_CUDA(cublasGetProperty, MINOR_VERSION, &minor);
  return base::Cat("cuBLAS ", major, ".", minor);
}

}  // namespace fanfold::kernels::cuda
