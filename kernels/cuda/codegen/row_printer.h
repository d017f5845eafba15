// Prints a row kernel as the member that Rows calls; see device/rows.h.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_ROW_PRINTER_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_ROW_PRINTER_H_

#include "kernels/cuda/codegen/launch_writer.h"

namespace fanfold::kernels::cuda {

// Each of the kernel's outputs must be a store, or reduce rows.
void PrintRows(const FusedKernel& kernel, Lowering& lowering);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_ROW_PRINTER_H_
