#include "kernels/cuda/codegen/nvrtc.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <memory>
#include <mutex>
#include <vector>

#include "base/status.h"
#include "kernels/cuda/codegen/headers.h"

namespace fanfold::kernels::cuda {
namespace {

absl::Status NvrtcStatus(nvrtcResult result) {
  if (result == NVRTC_SUCCESS) return absl::OkStatus();
  return absl::InternalError(base::Cat("NVRTC failed with ", nvrtcGetErrorString(result)));
}

// The NVRTC that this process has loaded, and how it compiles for one card.
struct Compiler {
  std::string name;
  bool assembles = true;  // If not, the driver compiles PTX that was made for an older card.
  std::vector<std::string> options;
};

// NVRTC opens its builtins by name, and that search ignores the module's RUNPATH. It does find a
// library that is already loaded. If there is none beside NVRTC, NVRTC's own error names it.
void LoadBuiltins(int major, int minor) {
  void* const nvrtc = dlopen(base::Cat("libnvrtc.so.", major).c_str(), RTLD_LAZY | RTLD_NOLOAD);
  std::array<char, PATH_MAX> folder{};
  if (nvrtc == nullptr || dlinfo(nvrtc, RTLD_DI_ORIGIN, folder.data()) != 0) return;
  dlopen(base::Cat(folder.data(), "/libnvrtc-builtins.so.", major, ".", minor).c_str(), RTLD_LAZY);
}

absl::StatusOr<Compiler> FindCompiler(int architecture) {
  int major = 0, minor = 0, count = 0;
  FANFOLD_RETURN_IF_ERROR(NvrtcStatus(nvrtcVersion(&major, &minor)));
  static std::once_flag loaded;
  std::call_once(loaded, LoadBuiltins, major, minor);
  Compiler compiler{base::Cat("NVRTC ", major, ".", minor)};

  FANFOLD_RETURN_IF_ERROR(NvrtcStatus(nvrtcGetNumSupportedArchs(&count)));
  std::vector<int> targets(count);  // Ascending.
  FANFOLD_RETURN_IF_ERROR(NvrtcStatus(nvrtcGetSupportedArchs(targets.data())));
  const auto newer = std::ranges::upper_bound(targets, architecture);
  if (newer == targets.begin()) {
    return absl::FailedPreconditionError(base::Cat(compiler.name, " no longer compiles for sm_",
                                                   architecture, "; use an older CUDA toolkit"));
  }
  compiler.assembles = newer[-1] == architecture;

  // A contracted multiply-add would give a fused kernel other bits than its unfused steps.
  // Division, square roots and subnormals are exact by default.
  compiler.options = {
      base::Cat("--gpu-architecture=", compiler.assembles ? "sm_" : "compute_", newer[-1]),
      "--std=c++20", "--fmad=false", "--device-as-default-execution-space",
      "--ptxas-options=--verbose"};
  const std::pair version(major, minor);
  if (version >= std::pair(12, 4)) compiler.options.emplace_back("--minimal");
  // A hit in NVRTC's own cache would leave the spills out of the log.
  if (version >= std::pair(12, 9)) compiler.options.emplace_back("--no-cache");
  return compiler;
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

absl::StatusOr<Compilation> RunNvrtc(const std::string& source, const Compiler& compiler,
                                     int min_blocks) {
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

  std::vector<std::string> options = compiler.options;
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
  FANFOLD_ASSIGN_OR_RETURN(
      compilation.cubin,
      compiler.assembles ? ReadOutput(program, nvrtcGetCUBINSize, nvrtcGetCUBIN) : compilation.ptx);
  return compilation;
}

}  // namespace

// By default the assembler fits several blocks on a multiprocessor. That suits most kernels, but
// makes a few large ones spill. Those are compiled again for one block, which keeps everything in
// registers.
absl::StatusOr<Compilation> CompileSource(const std::string& source, int architecture) {
  FANFOLD_ASSIGN_OR_RETURN(const Compiler compiler, FindCompiler(architecture));
  FANFOLD_ASSIGN_OR_RETURN(Compilation compilation, RunNvrtc(source, compiler, 0));
  if (SpilledBytes(compilation.log) == 0) return compilation;
  return RunNvrtc(source, compiler, 1);
}

// The kernel has a line of its own, and so has each helper that it calls, such as pow's.
int64_t SpilledBytes(std::string_view log) {
  constexpr std::string_view kAfterCount = " bytes spill stores";
  int64_t total = 0;
  for (size_t end = log.find(kAfterCount); end != std::string_view::npos;
       end = log.find(kAfterCount, end + 1)) {
    int64_t bytes = 0;
    std::from_chars(&log[log.rfind(' ', end - 1) + 1], &log[end], bytes);
    total += bytes;
  }
  return total;
}

absl::StatusOr<std::string> DescribeNvrtc(int architecture) {
  FANFOLD_ASSIGN_OR_RETURN(const Compiler compiler, FindCompiler(architecture));
  return base::Cat(compiler.name, compiler.assembles ? "" : " (through PTX)");
}

absl::StatusOr<std::string> CompilerIdentity(int architecture) {
  FANFOLD_ASSIGN_OR_RETURN(const Compiler compiler, FindCompiler(architecture));
  std::string identity = compiler.name + "\n";
  for (const std::string& option : compiler.options) identity += option + "\n";
  for (const Header& header : Headers()) identity += base::Cat(header.name, "\n", header.text);
  return identity;
}

}  // namespace fanfold::kernels::cuda
