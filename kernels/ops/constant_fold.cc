#include "kernels/ops/constant_fold.h"

#include "kernels/common/arithmetic.h"
#include "kernels/core/program.h"
#include "kernels/core/scalar.h"

namespace fanfold::kernels {
namespace {

// Returns the element of `shape` that element `index` of `wider` broadcasts from, or reduces to.
int64_t BroadcastIndex(int64_t index, const Shape& wider, const Shape& shape) {
  const Shape padded = PadToRank(shape, wider.size());
  Shape strides = DenseStrides(padded);
  for (size_t axis = 0; axis < padded.size(); ++axis) {
    if (padded[axis] == 1) strides[axis] = 0;
  }
  return OffsetOf(index, wider, strides);
}

std::optional<int64_t> FoldBinary(Primitive op, int64_t a, int64_t b) {
  return VisitBinary(op, [&]<Primitive P>() -> std::optional<int64_t> {
    if (!InDomain<P>(a, b)) return std::nullopt;
    return EvaluateBinary<P>(a, b);
  });
}

int64_t FoldReduction(const Term& term, const Term& x, int64_t index) {
  const Primitive step =
      term.op == Primitive::kSum
          ? Primitive::kAdd
          : (term.op == Primitive::kMax ? Primitive::kMaximum : Primitive::kMinimum);
  Shape reduced = x.shape;
  for (size_t axis = 0; axis < reduced.size(); ++axis) reduced[axis] /= term.shape[axis];
  const Shape strides = DenseStrides(x.shape);
  const int64_t* first = x.data.data() + OffsetOf(index, term.shape, strides);
  int64_t result = *first;
  for (int64_t i = 1; i < ElementCount(reduced); ++i)
    result = *FoldBinary(step, result, first[OffsetOf(i, reduced, strides)]);
  return result;
}

int64_t FoldConcat(const Graph& graph, const Term& term, int64_t index) {
  const int64_t outer = ElementCount(std::span(term.shape).first(term.data[0]));
  const int64_t row = index / (term.size() / outer);
  int64_t column = index % (term.size() / outer);
  for (const TermId* piece = term.operands.data();; ++piece) {
    const int64_t width = graph[*piece].size() / outer;
    if (column < width) return graph[*piece].data[row * width + column];
    column -= width;
  }
}

std::optional<int64_t> FoldElement(const Graph& graph, const Term& term, int64_t index) {
  using enum Primitive;
  const Term& x = graph[term.operands[0]];
  const auto operand = [&](int i) {
    const Term& source = graph[term.operands[i]];
    return source.data[BroadcastIndex(index, term.shape, source.shape)];
  };
  if (IsReduction(term.op)) return FoldReduction(term, x, index);
  switch (term.op) {
    case kReshape:
      return x.data[index];
    case kTranspose: {
      const Shape dense = DenseStrides(x.shape);
      Shape strides;
      for (int64_t axis : term.data) strides.push_back(dense[axis]);
      return x.data[OffsetOf(index, term.shape, strides)];
    }
    case kSlice: {
      const Shape dense = DenseStrides(x.shape);
      Shape strides;
      int64_t first = 0;
      for (size_t axis = 0; axis < dense.size(); ++axis) {
        first += term.data[axis] * dense[axis];
        strides.push_back(term.data[dense.size() + axis] * dense[axis]);
      }
      return x.data[first + OffsetOf(index, term.shape, strides)];
    }
    case kConcat:
      return FoldConcat(graph, term, index);
    case kGather: {
      const int64_t width = term.shape[1];
      return x.data[graph[term.operands[1]].data[index / width] * width + index % width];
    }
    case kBroadcast:
    case kCast:
      return operand(0);
    case kNeg:
      return EvaluateUnary<kNeg>(operand(0));
    case kAbs:
      return EvaluateUnary<kAbs>(operand(0));
    case kSelect:
      return operand(operand(0) != 0 ? 1 : 2);
    case kMatmul:
    case kScan:
    case kScatterAdd:
      return std::nullopt;
    default:
      return FoldBinary(term.op, operand(0), operand(1));
  }
}

}  // namespace

std::optional<Shape> FoldIntegers(const Graph& graph, const Term& term) {
  if (IsLeaf(term.op) || IsFloat(term.dtype) || term.size() == 0 ||
      term.size() > kMaxFoldedElements) {
    return std::nullopt;
  }
  for (TermId operand : term.operands) {
    if (graph[operand].op != Primitive::kConstant || IsFloat(graph[operand].dtype))
      return std::nullopt;
  }
  // A reduction visits each element of its operand, and any other term each of its own.
  const Term& widest = IsReduction(term.op) ? graph[term.operands[0]] : term;
  graph.meter().Work(widest.size() * (1 + std::ssize(widest.shape) / 16)).IgnoreError();
  Shape values;
  for (int64_t i = 0; i < term.size(); ++i) {
    const std::optional<int64_t> value = FoldElement(graph, term, i);
    if (!value) return std::nullopt;
    values.push_back(VisitDType(
        term.dtype, [&]<typename T>(T) { return Convert<int64_t>(Convert<T>(*value)); }));
  }
  return values;
}

}  // namespace fanfold::kernels
