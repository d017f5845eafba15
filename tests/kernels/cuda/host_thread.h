// What a kernel on the host knows of the thread that is running. It can include nothing.

#ifndef FANFOLD_TESTS_KERNELS_CUDA_HOST_THREAD_H_
#define FANFOLD_TESTS_KERNELS_CUDA_HOST_THREAD_H_

namespace fanfold::kernels::test {

struct HostThread {
  struct Position {
    unsigned x;
  };

  Position thread, block, grid;
  void (*barrier)();
  unsigned long (*shuffle)(unsigned mask, unsigned long value, unsigned distance);
};

using HostEntry = void (*)(HostThread* thread, const void* parameter);

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_CUDA_HOST_THREAD_H_
