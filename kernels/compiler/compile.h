// From a program to a plan: check, differentiate, simplify, fuse, and lay out memory.

#ifndef FANFOLD_KERNELS_COMPILER_COMPILE_H_
#define FANFOLD_KERNELS_COMPILER_COMPILE_H_

#include <span>

#include "absl/status/statusor.h"
#include "kernels/core/device.h"
#include "kernels/core/plan.h"
#include "kernels/core/program.h"

namespace fanfold::kernels {

struct CompileOptions {
  // If false, no term is shared, and each has a kernel of its own. That changes no result, except
  // where it changes the order of a sum.
  bool optimize = true;

  CompilePoll poll;

  // As in Device::Description.
  std::vector<DType> matmul_halves;
};

// Takes time about linear in the program, and little stack.
absl::StatusOr<Plan> Compile(const Program& program, std::span<const Input> inputs,
                             const CompileOptions& options = {});

// Compiles the program for what `device` can do, and prepares the plan on it.
absl::StatusOr<std::shared_ptr<const Executable>> CompileFor(const Device& device,
                                                             const Program& program,
                                                             std::span<const Input> inputs,
                                                             CompileOptions options = {});

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_COMPILE_H_
