// Chooses the build of the matrix product that suits this machine.

#ifndef FANFOLD_KERNELS_CPU_MATMUL_GEMM_DISPATCH_H_
#define FANFOLD_KERNELS_CPU_MATMUL_GEMM_DISPATCH_H_

#include <string>

#include "kernels/cpu/matmul/gemm.h"

namespace fanfold::kernels::cpu {

GemmFunctions ChooseGemm();

// The name of the widest instruction set that the CPU device uses, such as "AVX2" or "AVX-512".
// Only matrix products and steps have an AVX-512 build. The other loops use InstructionSet().
std::string WidestInstructionSet();

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_MATMUL_GEMM_DISPATCH_H_
