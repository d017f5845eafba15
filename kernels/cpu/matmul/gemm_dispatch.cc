#include "kernels/cpu/matmul/gemm_dispatch.h"

#include <hwy/targets.h>

#include "kernels/cpu/simd/simd.h"

namespace fanfold::kernels::cpu {
namespace {

struct GemmBuild {
  GemmFunctions (*functions)();
  const char* name;  // Null for the baseline.
};

// Highway picks the other loops from the same targets, so none of them is wider than this build.
GemmBuild WidestGemmBuild() {
#if HWY_ARCH_X86_64
  const int64_t targets = hwy::SupportedTargets();
  if ((targets & HWY_AVX3) != 0) return {Avx512Gemm, "AVX-512"};
  if ((targets & HWY_AVX2) != 0) return {Avx2Gemm, "AVX2"};
#endif
  return {BaselineGemm, nullptr};
}

}  // namespace

GemmFunctions ChooseGemm() { return WidestGemmBuild().functions(); }

std::string WidestInstructionSet() {
  const char* name = WidestGemmBuild().name;
  return name != nullptr ? name : InstructionSet();
}

}  // namespace fanfold::kernels::cpu
