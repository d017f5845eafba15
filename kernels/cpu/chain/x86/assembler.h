// Turns a chain into AVX2 or AVX-512 machine code. Unlike the interpreter, the code dispatches no
// op at run time, and keeps saved values in registers.

#ifndef FANFOLD_KERNELS_CPU_CHAIN_X86_ASSEMBLER_H_
#define FANFOLD_KERNELS_CPU_CHAIN_X86_ASSEMBLER_H_

#include "kernels/cpu/chain/chain.h"

namespace fanfold::kernels::cpu {

// Whether this build and this processor can run assembled chains. They need AVX2.
bool CanAssemble();

// Replaces the chain's interpreter with code that gives the same bits, except for the payload of a
// NaN. The chain is unchanged if CanAssemble is false, or if the system allows no executable
// memory.
void Assemble(Chain& chain);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_CHAIN_X86_ASSEMBLER_H_
