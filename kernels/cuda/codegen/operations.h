// The source text of a fused kernel's instructions, which all skeletons share. In that text, v3 is
// the value of instruction 3.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_OPERATIONS_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_OPERATIONS_H_

#include <string>

#include "kernels/cuda/codegen/launch_writer.h"

namespace fanfold::kernels::cuda {

// Takes a constant, or an elementwise instruction other than kCheckIndex. It adds any field that
// the text needs to `out`.
std::string OperationText(const FusedKernel& kernel, size_t index, LaunchWriter& out);

// The same for a kIota, given the text of the point's distance from the first one.
std::string IotaText(const FusedKernel& kernel, size_t index, std::string_view distance,
                     LaunchWriter& out);

std::string AccumulatorType(Primitive reduction, DType dtype, int lanes);

// The largest of the kernel's number of points, and the offsets from its accesses' first points.
int64_t LargestIndex(const FusedKernel& kernel);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_OPERATIONS_H_
