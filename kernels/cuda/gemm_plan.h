// A matrix product as calls to a BLAS's strided, batched gemm.

#ifndef FANFOLD_KERNELS_CUDA_GEMM_PLAN_H_
#define FANFOLD_KERNELS_CUDA_GEMM_PLAN_H_

#include <optional>
#include <vector>

#include "kernels/core/plan.h"

namespace fanfold::kernels::cuda {

// Distances are in elements.
struct GemmPlan {
  struct Matrix {
    int slot = 0;
    bool transposed = false;  // Its columns are contiguous, not its rows.
    int64_t leading = 0;      // From one of those to the next.
    int64_t stride = 0;       // From one matrix of a call to the next.
    Shape call_strides;       // Over `calls`.
  };

  DType dtype = DType::kFloat32;
  int64_t m = 0, n = 0, k = 0;
  int64_t count = 1;  // The products in each call.
  Shape calls;        // The batch axes that one call cannot span.
  Matrix a, b, c;
};

// Nothing for integers, for operands with no contiguous axis, or for very many calls.
std::optional<GemmPlan> PlanGemm(const MatmulKernel& kernel);

// A kernel that copies `from`, seen over `extents`, to a dense slot.
FusedKernel DenseCopy(const Shape& extents, const Access& from, int to);

// Has each float operand with no contiguous axis, such as the broadcast gradient of a sum, copied
// to a new slot at the end of the workspace first.
void MakeOperandsContiguous(Plan& plan);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_GEMM_PLAN_H_
