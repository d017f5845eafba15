// The CPU: oneTBB threads that run SIMD kernels.

#ifndef FANFOLD_KERNELS_CPU_CPU_DEVICE_H_
#define FANFOLD_KERNELS_CPU_CPU_DEVICE_H_

#include <memory>

#include "kernels/core/device.h"

namespace fanfold::kernels {

// oneTBB's limit on threads is process-wide, and the lowest one that is set applies. A CPU device
// sets this one, which counts the calling thread and leaves room for a second arena as large as its
// own. So work in that arena never waits for a long kernel to give up its thread.
constexpr int TbbThreadLimit(int threads) { return 2 * threads + 1; }

// Destroying it waits for the batches in progress.
std::unique_ptr<Device> MakeCpuDevice(int threads);

// For callers with threads of their own, who use only RunInline: it finishes any batch on the
// calling thread.
std::unique_ptr<Device> MakeInlineCpuDevice();

// The tasks that the costliest phase of a CPU device's executable has, and so the most threads that
// it can use.
int64_t CountCpuTasks(const Executable& executable);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CPU_CPU_DEVICE_H_
