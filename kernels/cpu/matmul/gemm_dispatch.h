// The widest instructions that the CPU device uses on this machine.

#ifndef FANFOLD_KERNELS_CPU_MATMUL_GEMM_DISPATCH_H_
#define FANFOLD_KERNELS_CPU_MATMUL_GEMM_DISPATCH_H_

#include <string>

#include "kernels/cpu/matmul/gemm.h"

namespace fanfold::kernels::cpu {

// The build of the matrix product to run.
GemmFunctions ChooseGemm();

// Such as "AVX2" or "AVX-512". With AVX-512, matrix products and steps use it, while the loops that
// have no such build use the InstructionSet of simd.h.
std::string WidestInstructionSet();

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_MATMUL_GEMM_DISPATCH_H_
