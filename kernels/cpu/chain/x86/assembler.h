// Turns a chain into machine code, in which no link is chosen at run time and values that the
// interpreter would save stay in registers.

#ifndef FANFOLD_KERNELS_CPU_CHAIN_X86_ASSEMBLER_H_
#define FANFOLD_KERNELS_CPU_CHAIN_X86_ASSEMBLER_H_

#include "kernels/cpu/chain/chain.h"

namespace fanfold::kernels::cpu {

// Whether this build has an assembler for this processor. It needs AVX2.
bool CanAssemble();

// Replaces the chain's interpreter with code that gives the same bits, but for the payload of a
// NaN. It leaves the chain alone unless CanAssemble, or where the system allows no executable
// memory.
void Assemble(Chain& chain);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_CHAIN_X86_ASSEMBLER_H_
