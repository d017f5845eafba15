// The constants of exp in float32, which the vector functions and the assembler share.

#ifndef FANFOLD_KERNELS_CPU_SIMD_EXP_CONSTANTS_H_
#define FANFOLD_KERNELS_CPU_SIMD_EXP_CONSTANTS_H_

#include <array>

namespace fanfold::kernels::cpu {

struct ExpConstants {
  // Beyond these, exp is 0 or infinite, and tanh(x / 2) is 1.
  float lowest = -104, highest = 89, highest_for_tanh = 20;

  // Adding this rounds a number to an integer, and leaves that, plus float32's exponent bias, in
  // the low bits.
  float rounder = 0x1.8p23F + 127;

  // ln 2 is taken in two parts, of which the first has few enough bits for an exact product.
  float log2_e = 1.44269502F, ln2_high = 0.693359375F, minus_ln2_low = 2.12194440e-4F;

  // A minimax fit of (exp(r) - 1 - r) / r^2, for |r| up to ln(2) / 2. The highest power is first.
  std::array<float, 5> series = {0.00138825097F, 0.00836658012F, 0.0416672006F, 0.166665435F,
                                 0.49999997F};
};
inline constexpr ExpConstants kExpConstants;

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_EXP_CONSTANTS_H_
