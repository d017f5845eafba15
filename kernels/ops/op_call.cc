#include "kernels/ops/op_call.h"

#include "kernels/core/scalar.h"
#include "kernels/ops/trace.h"

namespace fanfold::kernels {

Graph& OpCall::graph() const { return trace().graph(); }
Value OpCall::FailWith(absl::Status status) const { return trace().Fail(std::move(status)); }
bool OpCall::failed() const { return !trace().status().ok(); }

int64_t OpCall::OwnedBytes() const {
  int64_t bytes = HeapBytes(operands_) + HeapBytes(attributes_) + HeapBytes(offsets);
  for (const Attribute& attribute : attributes_) {
    if (const auto* list = std::get_if<Shape>(&attribute.value)) bytes += HeapBytes(*list);
    if (const auto* text = std::get_if<std::string>(&attribute.value)) bytes += HeapBytes(*text);
  }
  return bytes;
}

Value OpCall::Wrap(TermId term, std::optional<DType> dtype) const {
  return trace().Wrap(term, dtype.value_or(operands_[0].dtype()));
}

Value OpCall::List(const Shape& values) const {
  return Wrap(graph().Integers(values, DType::kInt64, {static_cast<int64_t>(values.size())}),
              DType::kInt64);
}

Value OpCall::Setting(std::string_view name, double fallback, Argument::Setting allowed) const {
  for (size_t i = 0; i < attributes_.size(); ++i) {
    if (attributes_[i].name != name) continue;
    allowed.attribute = static_cast<int>(i);
    return Wrap(graph().AddArgument({std::move(allowed), DType::kFloat64}, {}), DType::kFloat64);
  }
  return Wrap(graph().Scalar(fallback, DType::kFloat64), DType::kFloat64);
}

DType OpCall::GetDType(std::optional<DType> fallback) const {
  if (fallback && Find<std::string>("dtype") == nullptr) return *fallback;
  const absl::StatusOr<DType> dtype = base::ParseDType(Require<std::string>("dtype"));
  if (!dtype.ok()) FailWith(dtype.status());
  return dtype.value_or(DType::kFloat32);
}

int64_t OpCall::RequireSize(std::string_view name) const {
  const auto size = Require<int64_t>(name);
  if (size < 0) Fail(name, " must not be negative, but is ", size);
  return size;
}

int OpCall::Axis(int64_t axis, int rank) const {
  if (axis >= -rank && axis < rank) return static_cast<int>(axis < 0 ? axis + rank : axis);
  Fail("axis ", axis, " is out of range for shape ", FormatShape(operands_[0].shape()));
  return 0;
}

Shape OpCall::Axes(const Shape& axes, int rank) const {
  Shape counted;
  for (int64_t given : axes) {
    const int axis = Axis(given, rank);
    if (!failed() && std::ranges::count(counted, axis) > 0)
      Fail("axes ", FormatShape(axes), " name axis ", axis, " twice");
    if (failed()) return {};
    counted.push_back(axis);
  }
  return counted;
}

bool OpCall::CheckShape(const Shape& shape) const {
  if (const auto count = base::CheckedElementCount(shape); !count.ok()) FailWith(count.status());
  return !failed();
}

Shape OpCall::BroadcastShape() const {
  Shape shape;
  for (Value operand : operands_) {
    graph().meter().Work().IgnoreError();
    absl::StatusOr<Shape> wider = BroadcastShapes(shape, operand.shape());
    if (!wider.ok()) FailWith(wider.status());
    shape = std::move(wider).value_or(Shape());
  }
  return CheckShape(shape) ? shape : Shape();
}

Value CheckedIndices(const OpCall& c, Value indices, int64_t size) {
  if (size == 0 && ElementCount(indices.shape()) > 0)
    return c.Fail("an index is out of range: the axis has size 0");
  return c.Elementwise(Primitive::kCheckIndex,
                       {Cast(indices, DType::kInt64), Reshape(c.List({size}), {})});
}

// Positions are compared as float32 where that is exact, so the mask stays in a loop of floats.
Value MaskOfIndices(const OpCall& c, Value indices, int64_t depth) {
  const DType dtype = depth <= 1 << 24 ? DType::kFloat32 : DType::kInt64;
  const Value column = ExpandDims(CheckedIndices(c, indices, depth), -1);
  return Equal(Cast(column, dtype), Cast(c.Wrap(c.graph().Iota({depth}), DType::kInt64), dtype));
}

Value Coefficient(const OpCall& c, Value setting) {
  return c.Wrap(c.graph().Cast(setting.term(), ComputeDType(c[0].dtype())));
}

Value OpCall::Elementwise(Primitive primitive, const Values& operands) const {
  const OpCall checked(*op_, operands, {});
  checked.BroadcastShape();
  if (failed()) return operands[0];
  TermIds terms;
  for (Value operand : operands) terms.push_back(operand.term());
  const DType dtype = IsComparison(primitive) ? DType::kBool : operands.back().dtype();
  return Wrap(graph().Elementwise(primitive, ComputeDType(dtype), terms), dtype);
}

}  // namespace fanfold::kernels
