// An NVRTC whose output is its input, which the fake driver then compiles for the host. It refuses
// the options and targets that the real one does, and its log has the real one's traps.

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <string>

#include "base/status.h"
#include "tests/kernels/cuda_device/fake/card.h"

using fanfold::base::Cat;
using fanfold::kernels::test::FakeCard;
using fanfold::kernels::test::Matches;

struct _nvrtcProgram {
  std::string source, cubin, log;
};

namespace {

nvrtcResult GiveSize(const std::string& text, size_t* size) {
  *size = text.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult GiveText(const std::string& text, char* out) {
  std::memcpy(out, text.c_str(), text.size() + 1);
  return NVRTC_SUCCESS;
}

// Requires the card's lock.
std::vector<int> Targets() {
  std::vector<int> targets = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};
  std::erase_if(targets, [](int target) { return target < FakeCard::Get().oldest_target; });
  return targets;
}

nvrtcResult Refuse(nvrtcProgram program, std::string log) {
  program->log = std::move(log);
  return NVRTC_ERROR_COMPILATION;
}

// The real NVRTC opens its builtins by name, which finds them only if they are loaded or lie on the
// system's path.
bool BuiltinsAreLoaded() {
  return dlopen(FANFOLD_FAKE_BUILTINS, RTLD_LAZY | RTLD_NOLOAD) != nullptr;
}

}  // namespace

// The newest version is the toolkit's major version with no real minor one, so that the builtins
// are the fake's, and a cache of cubins never mistakes these for real ones.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  absl::MutexLock lock(&FakeCard::Get().mutex);
  const int version = FakeCard::Get().nvrtc_version;
  *major = version > 0 ? version / 10 : CUDA_VERSION / 1000;
  *minor = version > 0 ? version % 10 : 99;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  absl::MutexLock lock(&FakeCard::Get().mutex);
  *count = static_cast<int>(Targets().size());
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* targets) {
  absl::MutexLock lock(&FakeCard::Get().mutex);
  std::ranges::copy(Targets(), targets);
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "a simulated failure"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int /*headers*/, const char* const* /*texts*/,
                               const char* const* /*names*/) {
  *program = new _nvrtcProgram{source};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* given) {
  if (!BuiltinsAreLoaded()) return Refuse(program, "failed to open libnvrtc-builtins");
  FakeCard& card = FakeCard::Get();
  absl::MutexLock lock(&card.mutex);
  ++card.calls["nvrtcCompileProgram"];
  --card.compilations_to_gather;
  const auto gathered = [&] { return card.compilations_to_gather <= 0; };
  card.mutex.Await(absl::Condition(&gathered));

  const std::set<std::string> options(given, given + count);
  const int version = card.nvrtc_version > 0 ? card.nvrtc_version : INT32_MAX;
  for (const auto& [option, since] : {std::pair("--minimal", 124), std::pair("--no-cache", 129)}) {
    if (options.contains(option) && version < since)
      return Refuse(program, Cat("unrecognized option ", option));
  }
  const auto asks_for = [&](const char* kind, bool runs_on_newer) {
    return std::ranges::any_of(Targets(), [&](int target) {
      return options.contains(Cat("--gpu-architecture=", kind, target)) &&
             (runs_on_newer ? target <= card.architecture : target == card.architecture);
    });
  };
  if (asks_for("compute_", true)) return NVRTC_SUCCESS;
  if (!asks_for("sm_", false)) return Refuse(program, "invalid value for --gpu-architecture");
  program->cubin = program->source;

  // From 12.9, the assembler does not run if NVRTC's own cache has the kernel, as this one may.
  if (version >= 129 && !options.contains("--no-cache")) return NVRTC_SUCCESS;
  const bool spills =
      Matches(program->source, card.spilling) && !options.contains("-DFANFOLD_MIN_BLOCKS=1");
  for (const auto& [function, bytes] :
       {std::pair("fanfold_kernel", spills ? 88 : 0), std::pair("__internal_accurate_pow", 0)}) {
    program->log +=
        Cat("ptxas info    : Function properties for ", function, "\n    ", bytes,
            " bytes stack frame, ", bytes, " bytes spill stores, ", bytes, " bytes spill loads\n");
  }
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return GiveSize(program->cubin, size);
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* out) { return GiveText(program->cubin, out); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) {
  return GiveSize(program->source, size);
}
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* out) { return GiveText(program->source, out); }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  return GiveSize(program->log, size);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* out) {
  return GiveText(program->log, out);
}
