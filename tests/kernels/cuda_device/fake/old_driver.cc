// A driver for CUDA 11.8. Like any old driver it lacks functions that the module calls: here, all
// but this one.

#include <cuda.h>

CUresult cuDriverGetVersion(int* version) {
  *version = 11080;
  return CUDA_SUCCESS;
}
