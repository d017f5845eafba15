// An NVRTC whose output is its input, which the fake driver then compiles for the host.

#include <nvrtc.h>

#include <cstring>
#include <string>

struct _nvrtcProgram {
  std::string source;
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

}  // namespace

// No real version, so that a cache of cubins never mistakes these for real ones.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = *minor = 0;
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

nvrtcResult nvrtcCompileProgram(nvrtcProgram /*program*/, int /*count*/,
                                const char* const* /*options*/) {
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return GiveSize(program->source, size);
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* out) {
  return GiveText(program->source, out);
}
nvrtcResult nvrtcGetPTXSize(nvrtcProgram /*program*/, size_t* size) { return GiveSize("", size); }
nvrtcResult nvrtcGetPTX(nvrtcProgram /*program*/, char* out) { return GiveText("", out); }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram /*program*/, size_t* size) {
  return GiveSize("", size);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram /*program*/, char* out) { return GiveText("", out); }
