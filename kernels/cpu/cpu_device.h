// The CPU device. It lowers each kernel of a plan to phases, which run SIMD loops on oneTBB
// threads.

#ifndef FANFOLD_KERNELS_CPU_CPU_DEVICE_H_
#define FANFOLD_KERNELS_CPU_CPU_DEVICE_H_

#include <memory>

#include "kernels/core/device.h"

namespace fanfold::kernels {

// oneTBB's limit on threads is process-wide, and the lowest one that is set applies. A CPU device
// sets this one, which counts the calling thread and leaves room for a second arena of `threads`
// + 2. So work in that arena never waits for a long kernel to give up its thread.
constexpr int TbbThreadLimit(int threads) { return 2 * threads + 3; }

// Destroying the device waits for the batches in progress.
std::unique_ptr<Device> MakeCpuDevice(int threads);

// A device for callers that have threads of their own and use only RunInline. It finishes every
// batch on the calling thread.
std::unique_ptr<Device> MakeInlineCpuDevice();

// The number of tasks in the costliest phase of an executable, which is the most threads that the
// phase can use. The executable must come from a CPU device.
int64_t CountCpuTasks(const Executable& executable);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CPU_CPU_DEVICE_H_
