// The functions of floats that take many instructions. Chains and steps call the same loops, so
// both give the same bits.

#ifndef FANFOLD_KERNELS_CPU_SIMD_FUNCTIONS_H_
#define FANFOLD_KERNELS_CPU_SIMD_FUNCTIONS_H_

#include <cstdint>

#include "kernels/core/primitive.h"

namespace fanfold::kernels::cpu {

// Applies a function to `count` elements, which are a whole number of vectors. `out` may be `x`.
// Only kPow reads `exponent`, which points to one number for all the elements.
using MathFunction = void (*)(const void* x, const void* exponent, int64_t count, void* out);

// Returns null unless `op` is kFloor, kPow or transcendental, and `dtype` is float32 or float64.
MathFunction ChooseFunction(Primitive op, DType dtype);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_FUNCTIONS_H_
