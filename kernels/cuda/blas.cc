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

// cuBLAS is column-major, so a row-major c = a b is computed as c^T = b^T a^T.
template <typename T, typename Function>
absl::Status QueueGemms(Function function, cublasHandle_t handle, const GemmPlan& gemm,
                        std::span<const uint64_t> slots) {
  const T one = 1, zero = 0;
  const auto& [dtype, m, n, k, count, calls, a, b, c] = gemm;
  for (int64_t call = 0; call < ElementCount(calls); ++call) {
    const auto at = [&](const GemmPlan::Matrix& matrix) {
      return reinterpret_cast<T*>(slots[matrix.slot]) + matrix.offset +
             OffsetOf(call, gemm.calls, matrix.call_strides);
    };
    FANFOLD_RETURN_IF_ERROR(CallStatus(
        function(handle, b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                 a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N, n, m, k, &one, at(b), b.leading,
                 b.stride, at(a), a.leading, a.stride, &zero, at(c), c.leading, c.stride, count),
        "cuBLAS's gemm"));
  }
  return absl::OkStatus();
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

absl::Status Blas::Multiply(const GemmPlan& gemm, std::span<const uint64_t> slots) {
  return gemm.dtype == DType::kFloat32
             ? QueueGemms<float>(cublasSgemmStridedBatched_64, handle_, gemm, slots)
             : QueueGemms<double>(cublasDgemmStridedBatched_64, handle_, gemm, slots);
}

}  // namespace fanfold::kernels::cuda
