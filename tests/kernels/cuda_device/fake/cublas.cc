// cuBLAS's strided, batched gemm as its manual defines it: column-major, on the handle's stream.

#include <cublas_v2.h>

#include "tests/kernels/cuda_device/fake/card.h"

using fanfold::kernels::test::Demand;
using fanfold::kernels::test::FakeCard;

struct cublasContext {
  CUstream stream = nullptr;
  void* workspace = nullptr;
  cublasMath_t mode = CUBLAS_DEFAULT_MATH;
};

namespace {

cublasStatus_t CallBlas(const char* name, const std::function<void()>& body) {
  return FakeCard::Get().CallInContext(name, body) == CUDA_SUCCESS ? CUBLAS_STATUS_SUCCESS
                                                                   : CUBLAS_STATUS_EXECUTION_FAILED;
}

// op(X), which has `rows` and `columns`, for each product of a batch.
template <typename T>
struct BlasOperand {
  void DemandValid(int64_t count) const {
    Demand(leading >= (op == CUBLAS_OP_N ? rows : columns), "a leading dimension is too small");
    const int64_t elements = &At(count - 1, rows - 1, columns - 1) + 1 - data;
    FakeCard::Get().Reach(reinterpret_cast<CUdeviceptr>(data), elements * sizeof(T));
  }

  T& At(int64_t product, int64_t row, int64_t column) const {
    return data[product * stride +
                (op == CUBLAS_OP_N ? row + column * leading : column + row * leading)];
  }

  T* data;
  cublasOperation_t op;
  int64_t rows, columns, leading, stride;
};

template <typename T>
cublasStatus_t QueueProducts(cublasHandle_t handle, T alpha, BlasOperand<const T> a,
                             BlasOperand<const T> b, T beta, BlasOperand<T> c, int64_t count) {
  Demand(handle->workspace != nullptr &&
             handle->mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
         "repeatable products need the handle's own workspace, and full precision");
  const auto multiply = [=] {
    a.DemandValid(count);
    b.DemandValid(count);
    c.DemandValid(count);
    for (int64_t product = 0; product < count; ++product) {
      for (int64_t j = 0; j < c.columns; ++j) {
        for (int64_t i = 0; i < c.rows; ++i) {
          T sum = 0;
          for (int64_t p = 0; p < a.columns; ++p) sum += a.At(product, i, p) * b.At(product, p, j);
          T& out = c.At(product, i, j);
          out = beta == 0 ? alpha * sum : alpha * sum + beta * out;
        }
      }
    }
  };
  return CallBlas("gemm", [&] { FakeCard::Get().Queue(handle->stream, multiply); });
}

}  // namespace

const char* cublasGetStatusString(cublasStatus_t /*status*/) { return "a simulated failure"; }

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return CallBlas("cublasCreate", [&] {
    *handle = new cublasContext;
    ++FakeCard::Get().live_handles;
  });
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return CallBlas("cublasDestroy", [&] {
    delete handle;
    --FakeCard::Get().live_handles;
  });
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return CallBlas("cublasSetStream", [&] { *handle = {stream, nullptr, handle->mode}; });
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t /*bytes*/) {
  return CallBlas("cublasSetWorkspace", [&] { handle->workspace = workspace; });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return CallBlas("cublasSetMathMode", [&] { handle->mode = mode; });
}

cublasStatus_t cublasSgemmStridedBatched_64(cublasHandle_t handle, cublasOperation_t op_a,
                                            cublasOperation_t op_b, int64_t m, int64_t n, int64_t k,
                                            const float* alpha, const float* a, int64_t lda,
                                            long long stride_a, const float* b, int64_t ldb,
                                            long long stride_b, const float* beta, float* c,
                                            int64_t ldc, long long stride_c, int64_t count) {
  return QueueProducts<float>(handle, *alpha, {a, op_a, m, k, lda, stride_a},
                              {b, op_b, k, n, ldb, stride_b}, *beta,
                              {c, CUBLAS_OP_N, m, n, ldc, stride_c}, count);
}

cublasStatus_t cublasDgemmStridedBatched_64(cublasHandle_t handle, cublasOperation_t op_a,
                                            cublasOperation_t op_b, int64_t m, int64_t n, int64_t k,
                                            const double* alpha, const double* a, int64_t lda,
                                            long long stride_a, const double* b, int64_t ldb,
                                            long long stride_b, const double* beta, double* c,
                                            int64_t ldc, long long stride_c, int64_t count) {
  return QueueProducts<double>(handle, *alpha, {a, op_a, m, k, lda, stride_a},
                               {b, op_b, k, n, ldb, stride_b}, *beta,
                               {c, CUBLAS_OP_N, m, n, ldc, stride_c}, count);
}
