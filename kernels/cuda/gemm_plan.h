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
    DType dtype = DType::kFloat32;
    int64_t offset = 0;
    bool transposed = false;  // Whether its columns are contiguous, and not its rows.
    int64_t leading = 0;      // From one contiguous row or column to the next.
    int64_t stride = 0;       // From one matrix of a call to the next.
    Shape call_strides;       // One stride for each axis of `calls`.
  };

  int64_t m = 0, n = 0, k = 0;
  int64_t count = 1;  // The number of products in each call.
  Shape calls;        // The batch axes that one call cannot span.
  Matrix a, b, c;
};

// Returns nothing for integers, for an operand with no contiguous axis, or if the product would
// take very many calls.
std::optional<GemmPlan> PlanGemm(const MatmulKernel& kernel);

// Inserts a copy before each float product for any operand that has no contiguous axis, such as the
// broadcast gradient of a sum. The copies go to new slots at the end of the workspace.
void MakeOperandsContiguous(Plan& plan);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_GEMM_PLAN_H_
