// Lowers a fused kernel to a tile program.

#ifndef FANFOLD_KERNELS_CPU_TILING_LOWER_H_
#define FANFOLD_KERNELS_CPU_TILING_LOWER_H_

#include "kernels/core/plan.h"
#include "kernels/cpu/tiling/tile_program.h"

namespace fanfold::kernels::cpu {

TileProgram LowerToTiles(FusedKernel kernel);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_LOWER_H_
