// Compiles a launch's source with NVRTC, which needs neither a card nor a driver.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_NVRTC_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_NVRTC_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace fanfold::kernels::cuda {

struct Compilation {
  // What the driver loads. For a card that is newer than NVRTC, this is PTX and not machine code.
  std::string cubin;
  std::string ptx;
  std::string log;  // Warnings, and the assembler's count of registers and spills.
};

// `architecture` is 10 * major + minor, such as 90. Thread-safe. An error holds the compiler's log.
absl::StatusOr<Compilation> CompileSource(const std::string& source, int architecture);

// The bytes that all of a compilation's functions spill from registers, according to its log.
int64_t SpilledBytes(std::string_view log);

// Such as "NVRTC 13.0". Fails if NVRTC has no target that runs on the architecture.
absl::StatusOr<std::string> DescribeNvrtc(int architecture);

// Returns everything besides the source that a cubin depends on: NVRTC's version, the options and
// the headers.
absl::StatusOr<std::string> CompilerIdentity(int architecture);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_NVRTC_H_
