// Prints one pass of a fused kernel as the members that Map and Reduce call.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_PASS_PRINTER_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_PASS_PRINTER_H_

#include <map>

#include "kernels/cuda/codegen/launch_writer.h"
#include "kernels/cuda/codegen/layout.h"

namespace fanfold::kernels::cuda {

// For the slot of each mean, the number of elements that it averages.
using MeanCounts = std::map<int, int64_t>;

// An accumulated output is written once for each chunk, one copy after another. A crossing output
// is written under its strides, which here count warps along the innermost axis.
void PrintPass(const Pass& pass, const Layout& layout, const MeanCounts& counts,
               Lowering& lowering);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_PASS_PRINTER_H_
