// What NVRTC gives a kernel without any #include, for the host's compiler. HostKernel puts this
// before the source.

#ifndef FANFOLD_TESTS_KERNELS_CUDA_HOST_BUILTINS_H_
#define FANFOLD_TESTS_KERNELS_CUDA_HOST_BUILTINS_H_

#include "tests/kernels/cuda/host_thread.h"

#define __global__ __attribute__((used))
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
#define __forceinline__ inline
#define __shared__ static  // One block runs at a time.

static fanfold::kernels::test::HostThread* host_thread;

#define threadIdx host_thread->thread
#define blockIdx host_thread->block
#define gridDim host_thread->grid

#define __syncthreads() host_thread->barrier()

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  unsigned long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = host_thread->shuffle(mask, bits, distance);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long>(a) * b >> 32; }

inline void atomicMax(unsigned* word, unsigned value) {
  if (*word < value) *word = value;
}

inline void atomicMax(unsigned long long* word, unsigned long long value) {
  if (*word < value) *word = value;
}

#define FANFOLD_UNARY(name)                                     \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define FANFOLD_BINARY(name)                                                \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }

FANFOLD_UNARY(cos)
FANFOLD_UNARY(erf)
FANFOLD_UNARY(exp)
FANFOLD_UNARY(expm1)
FANFOLD_UNARY(fabs)
FANFOLD_UNARY(floor)
FANFOLD_UNARY(log)
FANFOLD_UNARY(log1p)
FANFOLD_UNARY(sin)
FANFOLD_UNARY(sqrt)
FANFOLD_UNARY(tanh)
FANFOLD_BINARY(copysign)
FANFOLD_BINARY(fmod)

inline float pow(float x, float y) { return __builtin_powf(x, y); }

// CUDA's pow(3, 1) is an ulp too small. This one errs so for every whole result but 0 and 1.
inline double pow(double x, double y) {
  const double result = __builtin_pow(x, y);
  const bool whole = fabs(result) > 1 && fabs(result) < 0x1p53 && result == floor(result);
  return whole ? __builtin_nextafter(result, 0) : result;
}

inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }

#endif  // FANFOLD_TESTS_KERNELS_CUDA_HOST_BUILTINS_H_
