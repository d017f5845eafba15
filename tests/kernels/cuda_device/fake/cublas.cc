// cuBLAS's strided, batched gemm as its manual defines it: column-major, on the handle's stream.

#include <cublas_v2.h>

#include "base/status.h"
#include "kernels/core/scalar.h"
#include "tests/kernels/cuda_device/fake/card.h"

using fanfold::DType;
using fanfold::base::Float16;
using fanfold::kernels::Convert;
using fanfold::kernels::VisitDType;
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

DType DTypeOf(cudaDataType type) {
  if (type == CUDA_R_16F) return DType::kFloat16;
  if (type == CUDA_R_16BF) return DType::kBFloat16;
  Demand(type == CUDA_R_32F || type == CUDA_R_64F, "a product takes real floats");
  return type == CUDA_R_32F ? DType::kFloat32 : DType::kFloat64;
}

// op(X), which has `rows` and `columns`, for each product of a batch.
struct BlasOperand {
  void DemandValid(int64_t count) const {
    Demand(leading >= (op == CUBLAS_OP_N ? rows : columns), "a leading dimension is too small");
    const int64_t elements = Offset(count - 1, rows - 1, columns - 1) + 1;
    FakeCard::Get().Reach(reinterpret_cast<CUdeviceptr>(data), elements * ElementBytes(dtype));
  }

  int64_t Offset(int64_t product, int64_t row, int64_t column) const {
    return product * stride + (op == CUBLAS_OP_N ? row + column * leading : column + row * leading);
  }

  template <typename W>
  W Get(int64_t product, int64_t row, int64_t column) const {
    return VisitDType(dtype, [&]<typename T>(T) {
      return Convert<W>(static_cast<const T*>(data)[Offset(product, row, column)]);
    });
  }

  template <typename W>
  void Set(int64_t product, int64_t row, int64_t column, W value) const {
    VisitDType(dtype, [&]<typename T>(T) {
      static_cast<T*>(const_cast<void*>(data))[Offset(product, row, column)] = Convert<T>(value);
    });
  }

  const void* data;
  DType dtype;
  cublasOperation_t op;
  int64_t rows, columns, leading, stride;
};

// W is the type that sums are kept in.
template <typename W>
cublasStatus_t QueueProducts(cublasHandle_t handle, const void* alpha, BlasOperand a, BlasOperand b,
                             const void* beta, BlasOperand c, int64_t count) {
  Demand(*static_cast<const W*>(alpha) == 1 && *static_cast<const W*>(beta) == 0,
         "alpha and beta have the type of the sums");
  const auto multiply = [=] {
    a.DemandValid(count);
    b.DemandValid(count);
    c.DemandValid(count);
    const bool as_tf32 = FakeCard::Get().wrong == "cuBLAS" && a.dtype == DType::kFloat32;
    for (int64_t product = 0; product < count; ++product) {
      for (int64_t j = 0; j < c.columns; ++j) {
        for (int64_t i = 0; i < c.rows; ++i) {
          W sum = 0;
          for (int64_t p = 0; p < a.columns; ++p) {
            const W left = a.Get<W>(product, i, p);
            // TF32 has the 10 bits of a float16's fraction.
            sum += (as_tf32 ? Convert<W>(Convert<Float16>(left)) : left) * b.Get<W>(product, p, j);
          }
          c.Set(product, i, j, sum);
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

cublasStatus_t cublasGetProperty(libraryPropertyType /*type*/, int* value) {
  *value = 0;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int64_t m, int64_t n,
    int64_t k, const void* alpha, const void* a, cudaDataType a_type, int64_t lda,
    long long stride_a, const void* b, cudaDataType b_type, int64_t ldb, long long stride_b,
    const void* beta, void* c, cudaDataType c_type, int64_t ldc, long long stride_c, int64_t count,
    cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  Demand(handle->workspace != nullptr &&
             handle->mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
         "repeatable products need the handle's own workspace, and full precision");
  const bool doubles = a_type == CUDA_R_64F;
  Demand(a_type == b_type && (c_type == a_type || (c_type == CUDA_R_32F && !doubles)) &&
             compute == (doubles ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F),
         "a product's types must be a row of cuBLAS's table");
  {
    absl::MutexLock lock(&FakeCard::Get().mutex);
    if (a_type == CUDA_R_16BF && FakeCard::Get().architecture < 80)
      return CUBLAS_STATUS_ARCH_MISMATCH;
    ++FakeCard::Get().calls[fanfold::base::Cat("gemm of ", DTypeName(DTypeOf(a_type)), " to ",
                                               DTypeName(DTypeOf(c_type)))];
  }
  return (doubles ? QueueProducts<double>
                  : QueueProducts<float>)(handle, alpha,
                                          {a, DTypeOf(a_type), op_a, m, k, lda, stride_a},
                                          {b, DTypeOf(b_type), op_b, k, n, ldb, stride_b}, beta,
                                          {c, DTypeOf(c_type), CUBLAS_OP_N, m, n, ldc, stride_c},
                                          count);
}
