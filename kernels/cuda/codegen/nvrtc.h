// Compiles a launch's source with NVRTC, which needs neither a card nor a driver.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_NVRTC_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_NVRTC_H_

#include <string>

#include "absl/status/statusor.h"

namespace fanfold::kernels::cuda {

struct Compilation {
  std::string cubin;
  std::string ptx;
  std::string log;  // Warnings, and the assembler's count of registers and spills.
};

// `architecture` is 10 * major + minor, such as 90. Thread-safe. An error holds the compiler's log.
absl::StatusOr<Compilation> CompileSource(const std::string& source, int architecture);

// Returns everything besides the source that a cubin depends on: NVRTC's version, the options and
// the headers.
absl::StatusOr<std::string> CompilerIdentity(int architecture);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_NVRTC_H_
