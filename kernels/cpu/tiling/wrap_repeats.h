// Along a tile's first axis, a broadcast input repeats, and so do the accumulators of a stack.
// Chains can go round one period of each, which is less to gather, to clear and to keep in L1.

#ifndef FANFOLD_KERNELS_CPU_TILING_WRAP_REPEATS_H_
#define FANFOLD_KERNELS_CPU_TILING_WRAP_REPEATS_H_

#include "kernels/cpu/tiling/tile_program.h"

namespace fanfold::kernels::cpu {

// Shortens what repeats within a tile to one period. Call it after PlanPrefetch.
void WrapRepeats(TileProgram& program);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_WRAP_REPEATS_H_
