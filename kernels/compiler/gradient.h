// Reverse-mode differentiation of a trace.

#ifndef FANFOLD_KERNELS_COMPILER_GRADIENT_H_
#define FANFOLD_KERNELS_COMPILER_GRADIENT_H_

#include <cstdint>

#include "kernels/ops/trace.h"

namespace fanfold::kernels {

class Differentiator {
 public:
  explicit Differentiator(Trace& trace) : trace_(trace) {}

  // The vector-Jacobian product of `y` for each of `xs`, or Value() where there is none. An unset
  // `upstream` is ones. The ops applied join the trace, so the results can be differentiated too.
  Values Gradients(Value y, Value upstream, const Values& xs);

 private:
  class Pass;

  Value Seed(Value y, Value upstream);

  Trace& trace_;
  int64_t visited_ = 0;  // By all calls, each of which may read the whole trace.
};

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_GRADIENT_H_
