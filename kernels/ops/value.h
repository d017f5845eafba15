// The notation that formulas and derivatives are written in.

#ifndef FANFOLD_KERNELS_OPS_VALUE_H_
#define FANFOLD_KERNELS_OPS_VALUE_H_

#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/core/program.h"
#include "kernels/ops/graph.h"

namespace fanfold::kernels {

class Trace;

// A tensor in a program being compiled. Two values are distinct to differentiation even where they
// share a term.
class Value {
 public:
  Value() = default;
  Value(Trace* trace, int id) : trace_(trace), id_(id) {}

  explicit operator bool() const { return trace_ != nullptr; }
  Trace& trace() const { return *trace_; }
  int id() const { return id_; }

  // dtype() is the dtype that the user sees. The term of a 16-bit value is float32.
  DType dtype() const;
  TermId term() const;
  const Shape& shape() const;
  int rank() const { return static_cast<int>(shape().size()); }

  // A scalar constant of this value's dtype.
  Value Like(double number) const;

 private:
  Trace* trace_ = nullptr;
  int id_ = 0;
};

using Values = absl::InlinedVector<Value, 2>;

// Applies an op of the table.
Value Apply(std::string_view op, Values operands, std::vector<Attribute> attributes = {});

inline Value operator+(Value a, Value b) { return Apply("add", {a, b}); }
inline Value operator-(Value a, Value b) { return Apply("sub", {a, b}); }
inline Value operator*(Value a, Value b) { return Apply("mul", {a, b}); }
inline Value operator/(Value a, Value b) { return Apply("div", {a, b}); }
inline Value operator-(Value a) { return Apply("neg", {a}); }
inline Value operator<(Value a, Value b) { return Apply("less", {a, b}); }
inline Value operator<=(Value a, Value b) { return Apply("less_equal", {a, b}); }
inline Value operator&(Value a, Value b) { return Apply("logical_and", {a, b}); }
inline Value operator|(Value a, Value b) { return Apply("logical_or", {a, b}); }

inline Value operator+(Value a, double b) { return a + a.Like(b); }
inline Value operator-(double a, Value b) { return b.Like(a) - b; }
inline Value operator*(double a, Value b) { return b.Like(a) * b; }
inline Value operator/(double a, Value b) { return b.Like(a) / b; }
inline Value operator<(double a, Value b) { return b.Like(a) < b; }
inline Value operator<(Value a, double b) { return a < a.Like(b); }

inline Value Equal(Value a, Value b) { return Apply("equal", {a, b}); }
inline Value IsZero(Value a) { return Equal(a, a.Like(0)); }
inline Value Where(Value condition, Value x, Value y) { return Apply("where", {condition, x, y}); }

// ZeroUnless gives `x` where the condition holds, and 0 elsewhere. ZeroWhere does the reverse.
inline Value ZeroUnless(Value condition, Value x) { return Where(condition, x, x.Like(0)); }
inline Value ZeroWhere(Value condition, Value x) { return Where(condition, x.Like(0), x); }

// Returns the elements of `accurate`, with the derivative of `simple`. The two must be the same
// function. `accurate` loses less to rounding, and `simple` has the shorter derivative.
Value DifferentiatedAs(Value accurate, Value simple);

inline Value Cast(Value x, DType dtype) {
  return Apply("cast", {x}, {{"dtype", std::string(DTypeName(dtype))}});
}
inline Value Reshape(Value x, const Shape& shape) {
  return Apply("reshape", {x}, {{"shape", shape}});
}
inline Value BroadcastTo(Value x, const Shape& shape) {
  return Apply("broadcast_to", {x}, {{"shape", shape}});
}
inline Value SumTo(Value x, const Shape& shape) { return Apply("sum_to", {x}, {{"shape", shape}}); }

inline Value ExpandDims(Value x, int64_t axis) {
  return Apply("expand_dims", {x}, {{"axis", axis}});
}

inline Value SliceAlong(Value x, int64_t axis, int64_t start, int64_t stop) {
  return Apply("slice", {x},
               {{"starts", Shape{start}}, {"stops", Shape{stop}}, {"axes", Shape{axis}}});
}

// Zeros of x's dtype.
inline Value Zeros(Value x, const Shape& shape) { return BroadcastTo(x.Like(0), shape); }

// A reduction that keeps its axes.
inline Value ReduceOver(std::string_view op, Value x, const Shape& axes) {
  return Apply(op, {x}, {{"axes", axes}, {"keepdims", true}});
}

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_VALUE_H_
