// The graph of primitives that ops' formulas write, simplified as it is built.

#ifndef FANFOLD_KERNELS_OPS_GRAPH_H_
#define FANFOLD_KERNELS_OPS_GRAPH_H_

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "kernels/common/compile_meter.h"
#include "kernels/core/plan.h"

namespace fanfold::kernels {

// An index into a Graph. A term's operands always come before it.
using TermId = int;
using TermIds = absl::InlinedVector<TermId, 4>;

struct Term {
  int64_t size() const { return ElementCount(shape); }

  Primitive op = Primitive::kLoad;
  DType dtype = DType::kFloat32;
  Shape shape;
  TermIds operands;

  // For kLoad, {input} or {-1 - argument}. For kConstant, its integers or the bits of one double.
  // For kTranspose, the permutation. For kSlice, each axis's start and then each one's step. For
  // kConcat, {axis}. For kScan, {mode, reverse}.
  Shape data;

  int origin = -1;  // The first of the program's nodes that needed it.
};

// Callers must check shapes and dtypes, since the graph does not. Integer constants are always
// folded, because shapes depend on them. So are empty tensors, so that no kernel ever sees one.
class Graph {
 public:
  // A longer chain of views is broken by a Copy, so that looking through views takes constant time.
  static constexpr int kMaxStackedViews = 8;

  // With `simplify`, equal terms are shared and zeros are dropped from sums. Once the meter has
  // returned an error, terms keep their dtypes and shapes but may have any values.
  // `matmul_halves` is as in Device::Description.
  Graph(bool simplify, CompileMeter& meter, std::vector<DType> matmul_halves)
      : simplify_(simplify), meter_(meter), matmul_halves_(std::move(matmul_halves)) {}

  CompileMeter& meter() const { return meter_; }

  // The reference stays valid as the graph grows.
  const Term& operator[](TermId id) const { return terms_[id]; }
  int size() const { return static_cast<int>(terms_.size()); }
  const std::vector<Argument>& arguments() const { return arguments_; }

  // The program's node that new terms belong to.
  void set_origin(int origin) { origin_ = origin; }

  TermId Input(int index, DType dtype, const Shape& shape);
  TermId AddArgument(Argument argument, const Shape& shape);
  TermId Scalar(double value, DType dtype);
  TermId Integers(Shape values, DType dtype, const Shape& shape);
  TermId Iota(const Shape& shape);  // Each element is its own position, in row-major order.
  TermId Filled(double value, DType dtype, const Shape& shape);

  // `dtype` is the result's.
  TermId Elementwise(Primitive op, DType dtype, const TermIds& operands);
  TermId Cast(TermId x, DType dtype);
  TermId AddN(std::span<const TermId> addends);

  // Returns a cast that is never simplified away, so that the term has memory of its own.
  TermId Copy(TermId x);

  // Returns a term equal to `x` that nothing else uses.
  TermId Unshared(TermId x);

  // Rounds a float32 intermediate to 16 bits. A sum is rounded straight from its accumulator.
  TermId Narrow(TermId x, DType dtype);

  TermId Broadcast(TermId x, const Shape& shape);
  TermId Reshape(TermId x, const Shape& shape);
  TermId Transpose(TermId x, const Shape& permutation);

  // The result has `shape`. The steps are positive, and every element lies within x.
  TermId Slice(TermId x, const Shape& starts, const Shape& steps, const Shape& shape);
  TermId Concat(const TermIds& pieces, int axis);

  // Running sums along the middle one of x's three axes.
  TermId Scan(TermId x, bool exclusive, bool reverse);

  // `shape` has x's rank, and 1 on each reduced axis.
  TermId Reduce(Primitive op, TermId x, const Shape& shape);

  // The operands are those of MatmulKernel, GatherKernel and ScatterKernel. The two operands of
  // Matmul must have equal batch axes.
  TermId Matmul(TermId a, TermId b);
  TermId Gather(TermId table, TermId indices);
  TermId ScatterAdd(TermId table, TermId indices, TermId updates);

  // The dtype in which Matmul takes factors of `dtype`.
  DType FactorDType(DType dtype) const;

  // Where a product of 16-bit factors is only rounded to 16 bits, makes the product write those
  // itself. `wanted` are the results. No term may be added afterwards.
  absl::Status RoundInsideProducts(std::span<const TermId> wanted);

  // Returns the elements of `x`, if it is an integer constant.
  std::optional<Shape> ConstantIntegers(TermId x) const;

  // Whether `x` is a constant whose elements are all +0.
  bool IsZero(TermId x) const;

 private:
  TermId Add(Term term);
  TermId Append(Term term);
  std::optional<TermId> NarrowExactly(TermId x, DType dtype);
  TermId NarrowScatter(const Term& scatter, DType dtype);
  TermId ViewLike(TermId view, TermId source);
  TermId SkipViews(TermId x) const;
  int CountViews(TermId x) const;

  const bool simplify_;
  CompileMeter& meter_;
  const std::vector<DType> matmul_halves_;
  int origin_ = -1;
  std::deque<Term> terms_;
  std::vector<Argument> arguments_;
  absl::flat_hash_map<size_t, TermId> by_hash_;
};

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_GRAPH_H_
