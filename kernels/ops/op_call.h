// One application of an op, as its formula and its derivative see it.

#ifndef FANFOLD_KERNELS_OPS_OP_CALL_H_
#define FANFOLD_KERNELS_OPS_OP_CALL_H_

#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "kernels/ops/op.h"

namespace fanfold::kernels {

// The number of operands, their dtypes and the attributes' types have already been checked. If one
// of the checks here fails, it fails the trace and returns a harmless value. So a formula need only
// test failed() before it relies on such a value.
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

  // Returns a numeric attribute, such as an optimizer's setting, as a float64 scalar. Its value is
  // checked at each run.
  Value Setting(std::string_view name, double fallback, Argument::Setting allowed) const;

  // Returns the `dtype` attribute.
  DType GetDType(std::optional<DType> fallback) const;

  // Returns a required attribute that is the size of an axis.
  int64_t RequireSize(std::string_view name) const;

  // Returns the axes counted from the front. None may be named twice.
  Shape Axes(const Shape& axes, int rank) const;

  // Returns `axis` counted from the front. A negative one counts from the back.
  int Axis(int64_t axis, int rank) const;

  // Whether the shape is within the limits.
  bool CheckShape(const Shape& shape) const;

  // The shape that all operands broadcast to.
  Shape BroadcastShape() const;

  // Applies a primitive to the call's operands, or to the ones given, broadcast together.
  Value Elementwise(Primitive primitive) const { return Elementwise(primitive, operands_); }
  Value Elementwise(Primitive primitive, const Values& operands) const;

  // Returns a term as a value with no gradient. Its dtype defaults to the first operand's.
  Value Wrap(TermId term, std::optional<DType> dtype = std::nullopt) const;

  // Returns a constant list of int64.
  Value List(const Shape& values) const;

  template <typename... Pieces>
  Value Fail(const Pieces&... pieces) const {
    return FailWith(base::Invalid(pieces...));
  }
  Value FailWith(absl::Status status) const;
  bool failed() const;

  // The heap that the call's operands and attributes take.
  int64_t OwnedBytes() const;

  // The formula of an op with several results returns the first, and puts the others here.
  Values more_results;
  int named_results = 1;  // How many results the node names.

  Shape offsets;  // Where each operand of a concat starts, which its formula leaves for its
                  // derivative.

 private:
  const Op* op_;
  Values operands_;
  std::vector<Attribute> attributes_;
};

inline Argument::Setting NotNegative() {
  return {0, 0, std::numeric_limits<double>::max(), "finite and not negative"};
}

// Settings combine in float64, and round once to the precision that the first operand computes in.
Value Coefficient(const OpCall& c, Value setting);

// Returns the indices as int64. A run fails unless all are positions along an axis of `size`.
Value CheckedIndices(const OpCall& c, Value indices, int64_t size);

// Returns a mask with a new last axis of `depth`, which is true at each of the checked indices.
Value MaskOfIndices(const OpCall& c, Value indices, int64_t depth);

// The formula of an op that is one primitive.
template <Primitive P>
Value SinglePrimitive(OpCall& call) {
  return call.Elementwise(P);
}

// The derivative of a sum or a broadcast.
inline Value PassGradient(const OpCall& /*call*/, Value g, Value /*y*/, int /*i*/) { return g; }

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_OP_CALL_H_
