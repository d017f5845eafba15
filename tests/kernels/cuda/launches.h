// The launches that a request becomes.

#ifndef FANFOLD_TESTS_KERNELS_CUDA_LAUNCHES_H_
#define FANFOLD_TESTS_KERNELS_CUDA_LAUNCHES_H_

#include <vector>

#include "kernels/compiler/compile.h"
#include "kernels/cuda/codegen/lower.h"
#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {

inline cuda::LoweredPlan Lowered(const Request& request, const cuda::LowerOptions& options = {},
                                 const CompilePoll& poll = {}) {
  CompileMeter meter(poll);
  const Plan plan =
      OrThrow(Compile(request.program, request.inputs, {.matmul_halves = {kF16, kBF16}}));
  return OrThrow(cuda::Lower(plan, options, meter));
}

inline std::vector<cuda::KernelLaunch> LaunchesOf(const Request& request,
                                                  const cuda::LowerOptions& options = {}) {
  std::vector<cuda::KernelLaunch> launches;
  for (auto& step : Lowered(request, options).steps)
    launches.push_back(std::get<cuda::KernelLaunch>(std::move(step)));
  return launches;
}

// One op, on inputs that have no elements.
inline Request DeclaredOp(const std::string& op, const std::vector<Shape>& shapes,
                          Attributes attributes = {}, DType dtype = kF32) {
  Request r;
  Names operands;
  for (const Shape& shape : shapes) operands.push_back(r.Declared(shape, dtype));
  return r.Output({r.Op(op, operands, std::move(attributes))});
}

inline Request DeclaredSum(const Shape& shape, const Shape& kept, DType dtype = kF32) {
  return DeclaredOp("sum_to", {shape}, {{"shape", kept}}, dtype);
}

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_CUDA_LAUNCHES_H_
