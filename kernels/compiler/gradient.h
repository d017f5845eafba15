// Reverse-mode differentiation of a trace.

#ifndef FANFOLD_KERNELS_COMPILER_GRADIENT_H_
#define FANFOLD_KERNELS_COMPILER_GRADIENT_H_

#include <cstdint>

#include "kernels/ops/trace.h"

namespace fanfold::kernels {

class Differentiator {
 public:
  explicit Differentiator(Trace& trace) : trace_(trace) {}

  // Returns the vector-Jacobian product of `y` for each of `xs`, or Value() where there is none. An
  // unset `upstream` stands for ones. The ops applied are added to the trace, so the results can be
  // differentiated too.
  Values Gradients(Value y, Value upstream, const Values& xs);

 private:
  class BackwardPass;

  Value Seed(Value y, Value upstream);

  Trace& trace_;
  int64_t visited_ = 0;  // The entries visited by all calls. Each call may read the whole trace.
};

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_GRADIENT_H_
