#include "kernels/cuda/codegen/nvrtc.h"

#include <nvrtc.h>

#include <memory>
#include <vector>

#include "absl/strings/match.h"
#include "base/status.h"
#include "kernels/cuda/codegen/headers.h"

namespace fanfold::kernels::cuda {
namespace {

// A contracted multiply-add would give a fused kernel other bits than its unfused steps. Division,
// square roots and subnormals are exact by default.
std::vector<std::string> NvrtcOptions(int architecture) {
  return {base::Cat("--gpu-architecture=sm_", architecture), "--std=c++20", "--fmad=false",
          "--device-as-default-execution-space", "--ptxas-options=--verbose"};
}

absl::Status NvrtcStatus(nvrtcResult result) {
  if (result == NVRTC_SUCCESS) return absl::OkStatus();
  return absl::InternalError(base::Cat("NVRTC failed with ", nvrtcGetErrorString(result)));
}

absl::StatusOr<std::string> ReadOutput(nvrtcProgram program,
                                       nvrtcResult (*get_size)(nvrtcProgram, size_t*),
                                       nvrtcResult (*get)(nvrtcProgram, char*)) {
  size_t size = 0;
  FANFOLD_RETURN_IF_ERROR(NvrtcStatus(get_size(program, &size)));
  std::string bytes(size, '\0');
  FANFOLD_RETURN_IF_ERROR(NvrtcStatus(get(program, bytes.data())));
  return bytes;
}

absl::StatusOr<Compilation> RunNvrtc(const std::string& source, int architecture, int min_blocks) {
  std::vector<const char*> texts;
  std::vector<const char*> names;
  for (const Header& header : Headers()) {
    texts.push_back(header.text);
    names.push_back(header.name);
  }
  nvrtcProgram program = nullptr;
  FANFOLD_RETURN_IF_ERROR(
      NvrtcStatus(nvrtcCreateProgram(&program, source.c_str(), "kernel.cu",
                                     static_cast<int>(names.size()), texts.data(), names.data())));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program,
                                                                            nvrtcDestroyProgram);

  std::vector<std::string> options = NvrtcOptions(architecture);
  options.push_back(base::Cat("-DFANFOLD_MIN_BLOCKS=", min_blocks));
  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());
  const absl::Status status = NvrtcStatus(
      nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data()));

  Compilation compilation;
  FANFOLD_ASSIGN_OR_RETURN(compilation.log,
                           ReadOutput(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog));
  std::erase(compilation.log, '\0');
  if (!status.ok()) return absl::InternalError(base::Cat(status.message(), ":\n", compilation.log));
  FANFOLD_ASSIGN_OR_RETURN(compilation.ptx, ReadOutput(program, nvrtcGetPTXSize, nvrtcGetPTX));
  std::erase(compilation.ptx, '\0');
  FANFOLD_ASSIGN_OR_RETURN(compilation.cubin,
                           ReadOutput(program, nvrtcGetCUBINSize, nvrtcGetCUBIN));
  return compilation;
}

}  // namespace

// By default the assembler fits several blocks on a multiprocessor. That suits most kernels, but
// makes a few large ones spill. Those are compiled again for one block, which keeps everything in
// registers.
absl::StatusOr<Compilation> CompileSource(const std::string& source, int architecture) {
  FANFOLD_ASSIGN_OR_RETURN(Compilation compilation, RunNvrtc(source, architecture, 0));
  if (absl::StrContains(compilation.log, " 0 bytes spill stores")) return compilation;
  return RunNvrtc(source, architecture, 1);
}

absl::StatusOr<std::string> CompilerIdentity(int architecture) {
  int major = 0;
  int minor = 0;
  FANFOLD_RETURN_IF_ERROR(NvrtcStatus(nvrtcVersion(&major, &minor)));
  std::string identity = base::Cat("NVRTC ", major, ".", minor, "\n");
  for (const std::string& option : NvrtcOptions(architecture)) identity += option + "\n";
  for (const Header& header : Headers()) identity += base::Cat(header.name, "\n", header.text);
  return identity;
}

}  // namespace fanfold::kernels::cuda
