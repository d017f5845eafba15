#include "kernels/ops/value.h"

#include <utility>

#include "kernels/core/scalar.h"
#include "kernels/ops/trace.h"

namespace fanfold::kernels {

DType Value::dtype() const { return (*trace_)[id_].dtype; }
TermId Value::term() const { return (*trace_)[id_].term; }
const Shape& Value::shape() const { return trace_->graph()[term()].shape; }

Value Value::Like(double number) const {
  return trace_->Wrap(trace_->graph().Scalar(number, ComputeDType(dtype())), dtype());
}

Value DifferentiatedAs(Value accurate, Value simple) {
  return accurate.trace().Alias(accurate, simple);
}

Value Apply(std::string_view op, Values operands, std::vector<Attribute> attributes) {
  Trace& trace = operands[0].trace();
  return trace.Apply(*FindOp(op), std::move(operands), std::move(attributes))[0];
}

}  // namespace fanfold::kernels
