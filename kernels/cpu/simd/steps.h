// Steps: loops that each apply one elementwise primitive to a tile. They run whatever a chain
// cannot. The simple ones are scalar bodies, which the compiler vectorizes for each target.

#ifndef FANFOLD_KERNELS_CPU_SIMD_STEPS_H_
#define FANFOLD_KERNELS_CPU_SIMD_STEPS_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/core/primitive.h"
#include "kernels/cpu/simd/functions.h"
#include "kernels/cpu/simd/simd.h"

namespace fanfold::kernels::cpu {

// One primitive applied to a tile. Its operands and result are indices into a table of pointers.
struct Step {
  // Returns false if an operand is outside the primitive's domain.
  using Function = bool (*)(const Step& step, std::byte* const* values, int64_t count,
                            Prefetch prefetch);

  Function function = nullptr;
  MathFunction math = nullptr;  // What `function` calls, if the primitive has one.
  uint16_t result = 0;
  uint16_t arity = 0;
  std::array<uint16_t, kMaxAddends> operands{};

  // The elements by which each operand advances after a strip. It is kStrip, or 0 for an operand
  // that is uniform over the tile and is held as a single strip.
  std::array<uint8_t, kMaxAddends> advance{};
};

// `operand` is the last operand's dtype.
Step::Function ChooseStep(Primitive op, DType operand, DType result);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SIMD_STEPS_H_
