// A broadcast input repeats along a tile's first axis, and tile sums can be made to. A chain can
// then loop over a single period of each, which leaves less to gather, to clear and to keep in L1.

#ifndef FANFOLD_KERNELS_CPU_TILING_WRAP_REPEATS_H_
#define FANFOLD_KERNELS_CPU_TILING_WRAP_REPEATS_H_

#include "kernels/cpu/tiling/tile_program.h"

namespace fanfold::kernels::cpu {

// Shortens whatever repeats within a tile to one period. Call it after PlanPrefetch.
void WrapRepeats(TileProgram& program);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_WRAP_REPEATS_H_
