// The interpreter of chains, which runs wherever a chain is not assembled.

#ifndef FANFOLD_KERNELS_CPU_CHAIN_INTERPRETER_H_
#define FANFOLD_KERNELS_CPU_CHAIN_INTERPRETER_H_

#include "kernels/cpu/chain/chain.h"

namespace fanfold::kernels::cpu {

// Returns a function that runs any chain of the dtype.
Chain::Function ChooseInterpreter(DType dtype);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_CHAIN_INTERPRETER_H_
