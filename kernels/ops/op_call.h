// One application of an op, as its formula and its derivative see it.

#ifndef FANFOLD_KERNELS_OPS_OP_CALL_H_
#define FANFOLD_KERNELS_OPS_OP_CALL_H_

#include <optional>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "kernels/ops/op.h"

namespace fanfold::kernels {

// The operands' count and dtypes and the attributes' types have been checked. A check that fails
// here fails the trace and returns something harmless, so a formula need only stop before it would
// rely on the result.
class OpCall {
 public:
  OpCall(const Op& op, Values operands, std::vector<Attribute> attributes)
      : op_(&op), operands_(std::move(operands)), attributes_(std::move(attributes)) {}

  const Op* op() const { return op_; }
  const Values& operands() const { return operands_; }
  Value operator[](int i) const { return operands_[i]; }
  Trace& trace() const { return operands_[0].trace(); }
  Graph& graph() const;

  template <typename T>
  const T* Find(std::string_view name) const {
    for (const Attribute& attribute : attributes_) {
      if (attribute.name == name) return std::get_if<T>(&attribute.value);
    }
    return nullptr;
  }
  template <typename T>
  T Get(std::string_view name, T fallback) const {
    const T* value = Find<T>(name);
    return value != nullptr ? *value : fallback;
  }
  template <typename T>
  T Require(std::string_view name) const {
    if (Find<T>(name) == nullptr) Fail("attribute ", name, " is required");
    return Get(name, T());
  }

  // An optimizer setting as a float64 scalar. Its value is checked at each run.
  Value Setting(std::string_view name, double fallback, Argument::Setting allowed) const;

  // A `dtype` attribute.
  DType GetDType(std::optional<DType> fallback) const;

  // A required attribute that is the size of an axis.
  int64_t RequireSize(std::string_view name) const;

  // `axis` counted from the front.
  int Axis(int64_t axis, int rank) const;

  // Whether the shape is within the limits.
  bool CheckShape(const Shape& shape) const;

  // The shape that all operands broadcast to.
  Shape BroadcastShape() const;

  // A primitive on the operands, or on others, broadcast together.
  Value Elementwise(Primitive primitive) const { return Elementwise(primitive, operands_); }
  Value Elementwise(Primitive primitive, const Values& operands) const;

  // A term as a value with no gradient; by default of the first operand's dtype.
  Value Wrap(TermId term, std::optional<DType> dtype = std::nullopt) const;

  // An int64 list.
  Value List(const Shape& values) const;

  template <typename... Pieces>
  Value Fail(const Pieces&... pieces) const {
    return FailWith(base::Invalid(pieces...));
  }
  Value FailWith(absl::Status status) const;
  bool failed() const;

  // The heap that its operands and attributes take.
  int64_t OwnedBytes() const;

  Value second_result;  // Set by the formula of an op with two.

 private:
  const Op* op_;
  Values operands_;
  std::vector<Attribute> attributes_;
};

// The formula of an op that is one primitive.
template <Primitive P>
Value SinglePrimitive(OpCall& call) {
  return call.Elementwise(P);
}

// The derivative of a sum or a broadcast.
inline Value PassGradient(const OpCall& /*call*/, Value g, Value /*y*/, int /*i*/) { return g; }

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_OP_CALL_H_
