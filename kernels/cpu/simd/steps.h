// The loops for one primitive each, which run what a chain does not. Simple ones are scalar bodies
// that the compiler vectorizes for each target.

#ifndef FANFOLD_KERNELS_CPU_SIMD_STEPS_H_
#define FANFOLD_KERNELS_CPU_SIMD_STEPS_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/core/primitive.h"
#include "kernels/cpu/simd/simd.h"

namespace fanfold::kernels::cpu {

// One elementwise primitive. Its operands and result are indices into a table of pointers.
struct Step {
  // False if an operand is outside the primitive's domain.
  using Function = bool (*)(const Step& step, std::byte* const* values, int64_t count,
                            Prefetch prefetch);

  Function function = nullptr;
  uint16_t result = 0;
  uint16_t arity = 0;
  std::array<uint16_t, kMaxAddends> operands{};

  // kStrip, or 0 for an operand that is the same all over the tile and is held as one strip.
  std::array<uint8_t, kMaxAddends> advance{};
};

// `operand` is the last operand's dtype.
Step::Function ChooseStep(Primitive op, DType operand, DType result);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_STEPS_H_
