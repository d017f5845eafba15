#include "kernels/ops/graph.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "absl/hash/hash.h"
#include "kernels/core/scalar.h"
#include "kernels/ops/constant_fold.h"

namespace fanfold::kernels {
namespace {

auto Identity(const Term& term) {
  return std::tie(term.op, term.dtype, term.shape, term.operands, term.data);
}

}  // namespace

TermId Graph::Add(Term term) {
  if (term.size() == 0 && term.op != Primitive::kBroadcast)
    return Filled(0, term.dtype, term.shape);
  meter_.Work(1 + std::ssize(term.shape) / 4).IgnoreError();
  if (std::optional<Shape> values = FoldIntegers(*this, term)) {
    term = {Primitive::kConstant, term.dtype, term.shape, {}, *std::move(values)};
  }
  if (IsView(term.op) && CountViews(term.operands[0]) == kMaxStackedViews)
    term.operands[0] = Copy(term.operands[0]);
  if (simplify_) {
    // If two different terms have the same hash, the second is simply not shared.
    const auto [twin, added] = by_hash_.try_emplace(absl::HashOf(Identity(term)), size());
    if (!added && Identity(terms_[twin->second]) == Identity(term)) return twin->second;
  }
  term.origin = origin_;
  return Append(std::move(term));
}

TermId Graph::Append(Term term) {
  meter_
      .Hold(kDequeEntryBytes<Term> + kHashEntryBytes<decltype(by_hash_)::value_type> +
            HeapBytes(term.shape) + HeapBytes(term.operands) + HeapBytes(term.data))
      .IgnoreError();
  terms_.push_back(std::move(term));
  return size() - 1;
}

TermId Graph::Filled(double value, DType dtype, const Shape& shape) {
  return Broadcast(Scalar(value, dtype), shape);
}

TermId Graph::SkipViews(TermId x) const {
  while (IsView(terms_[x].op)) x = terms_[x].operands[0];
  return x;
}

int Graph::CountViews(TermId x) const {
  return IsView(terms_[x].op) ? 1 + CountViews(terms_[x].operands[0]) : 0;
}

TermId Graph::Input(int index, DType dtype, const Shape& shape) {
  return Add({Primitive::kLoad, dtype, shape, {}, {index}});
}

TermId Graph::AddArgument(Argument argument, const Shape& shape) {
  if (ElementCount(shape) == 0) return Filled(0, argument.dtype, shape);
  argument.origin = origin_;
  meter_.Hold(kVectorEntryBytes<Argument> + HeapBytes(argument)).IgnoreError();
  arguments_.push_back(std::move(argument));
  return Input(-static_cast<int>(arguments_.size()), arguments_.back().dtype, shape);
}

TermId Graph::Scalar(double value, DType dtype) {
  const int64_t bits =
      IsFloat(dtype)
          ? std::bit_cast<int64_t>(value)
          : VisitDType(dtype, [&]<typename T>(T) { return Convert<int64_t>(Convert<T>(value)); });
  return Add({Primitive::kConstant, dtype, {}, {}, {dtype == DType::kBool ? bits != 0 : bits}});
}

TermId Graph::Integers(Shape values, DType dtype, const Shape& shape) {
  return Add({Primitive::kConstant, dtype, shape, {}, std::move(values)});
}

TermId Graph::Iota(const Shape& shape) { return Add({Primitive::kIota, DType::kInt64, shape}); }

bool Graph::IsZero(TermId x) const {
  const Term& source = terms_[SkipViews(x)];
  return source.op == Primitive::kConstant &&
         std::ranges::all_of(source.data, [](int64_t bits) { return bits == 0; });
}

std::optional<Shape> Graph::ConstantIntegers(TermId x) const {
  if (terms_[x].size() == 0) return Shape();
  if (terms_[x].op != Primitive::kConstant || IsFloat(terms_[x].dtype)) return std::nullopt;
  return terms_[x].data;
}

TermId Graph::Elementwise(Primitive op, DType dtype, const TermIds& operands) {
  Shape shape;
  for (TermId operand : operands) shape = *BroadcastShapes(shape, terms_[operand].shape);
  // Broadcasts move after the arithmetic, which leaves the least to compute and to store.
  TermIds sources = operands;
  Shape source_shape;
  for (TermId& source : sources) {
    if (simplify_ && ElementCount(shape) > 0 && terms_[source].op == Primitive::kBroadcast) {
      source = terms_[source].operands[0];
    }
    source_shape = *BroadcastShapes(source_shape, terms_[source].shape);
  }
  return Broadcast(Add({op, dtype, source_shape, sources}), shape);
}

TermId Graph::Cast(TermId x, DType dtype) {
  const DType from = terms_[x].dtype;
  if (from == dtype) return x;
  if (dtype == DType::kBool) return Elementwise(Primitive::kNotEqual, dtype, {x, Scalar(0, from)});
  return Elementwise(Primitive::kCast, dtype, {x});
}

TermId Graph::Copy(TermId x) {
  return Add({Primitive::kCast, terms_[x].dtype, terms_[x].shape, {x}});
}

TermId Graph::Unshared(TermId x) { return Append(terms_[x]); }

TermId Graph::AddN(std::span<const TermId> addends) {
  const DType dtype = terms_[addends[0]].dtype;
  Shape shape;
  TermIds level;
  for (TermId addend : addends) {
    meter_.Work().IgnoreError();
    shape = *BroadcastShapes(shape, terms_[addend].shape);
    if (!simplify_ || !IsZero(addend)) level.push_back(addend);
  }
  if (level.empty() || ElementCount(shape) == 0) return Filled(0, dtype, shape);
  if (!IsFloat(dtype)) {
    TermId sum = level[0];
    for (size_t i = 1; i < level.size() && meter_.status().ok(); ++i)
      sum = Elementwise(Primitive::kAdd, dtype, {sum, level[i]});
    return Broadcast(sum, shape);
  }
  while (level.size() > kMaxAddends) {
    TermIds sums;
    for (size_t i = 0; i < level.size(); i += kMaxAddends) {
      if (!meter_.status().ok()) return Filled(0, dtype, shape);
      const TermIds group(level.begin() + i,
                          level.begin() + std::min(i + kMaxAddends, level.size()));
      sums.push_back(Elementwise(Primitive::kAddN, DType::kFloat64, group));
    }
    level = sums;
  }
  return Broadcast(Elementwise(Primitive::kAddN, dtype, level), shape);
}

// Returns `source` under the same views as `view` has over its own source.
TermId Graph::ViewLike(TermId view, TermId source) {
  const Term& term = terms_[view];
  if (!IsView(term.op)) return source;
  const TermId inner = ViewLike(term.operands[0], source);
  if (term.op == Primitive::kTranspose) return Transpose(inner, term.data);
  if (term.op == Primitive::kReshape) return Reshape(inner, term.shape);
  if (term.op == Primitive::kBroadcast) return Broadcast(inner, term.shape);
  return Add({Primitive::kSlice, terms_[inner].dtype, term.shape, {inner}, term.data});
}

// Returns `x` in 16 bits if it is zero, or was widened from them.
std::optional<TermId> Graph::NarrowExactly(TermId x, DType dtype) {
  if (IsZero(x)) return Cast(x, dtype);
  const Term& source = terms_[SkipViews(x)];
  if (source.op != Primitive::kCast || terms_[source.operands[0]].dtype != dtype)
    return std::nullopt;
  return ViewLike(x, source.operands[0]);
}

// A scatter starts from its table in the result's dtype. A table that 16 bits cannot hold is summed
// in float64 instead, so that the result still rounds once.
TermId Graph::NarrowScatter(const Term& scatter, DType dtype) {
  const TermIds& x = scatter.operands;
  if (const std::optional<TermId> table = NarrowExactly(x[0], dtype))
    return ScatterAdd(*table, x[1], x[2]);
  return Cast(ScatterAdd(Cast(x[0], DType::kFloat64), x[1], x[2]), dtype);
}

TermId Graph::Narrow(TermId x, DType dtype) {
  if (!IsHalf(dtype)) return x;
  if (const std::optional<TermId> exact = NarrowExactly(x, dtype)) return *exact;
  Term term = terms_[SkipViews(x)];
  if (term.op == Primitive::kScatterAdd) return ViewLike(x, NarrowScatter(term, dtype));
  if (term.op == Primitive::kConcat) {
    for (TermId& piece : term.operands) {
      // Nested concats are not followed, since they may be thousands deep.
      piece = terms_[SkipViews(piece)].op == Primitive::kConcat ? Cast(piece, dtype)
                                                                : Narrow(piece, dtype);
    }
  } else if (!IsReduction(term.op) && term.op != Primitive::kAddN && term.op != Primitive::kScan) {
    return Cast(x, dtype);
  }
  term.dtype = dtype;
  return ViewLike(x, Add(std::move(term)));
}

TermId Graph::Broadcast(TermId x, const Shape& shape) {
  const Term& term = terms_[x];
  if (term.shape == shape) return x;
  if (term.op == Primitive::kBroadcast) return Broadcast(term.operands[0], shape);
  if (term.size() == ElementCount(shape)) return Reshape(x, shape);
  return Add({Primitive::kBroadcast, term.dtype, shape, {x}});
}

TermId Graph::Reshape(TermId x, const Shape& shape) {
  const Term& term = terms_[x];
  if (term.shape == shape) return x;
  if (term.op == Primitive::kReshape) return Reshape(term.operands[0], shape);
  if (term.op == Primitive::kIota) return Iota(shape);
  if (term.op == Primitive::kBroadcast && terms_[term.operands[0]].size() == 1) {
    return Broadcast(Reshape(term.operands[0], {}), shape);
  }
  return Add({Primitive::kReshape, term.dtype, shape, {x}});
}

TermId Graph::Transpose(TermId x, const Shape& permutation) {
  const Term& term = terms_[x];
  Shape shape;
  Shape moved;  // The axes that hold more than one element, in their new order.
  for (int64_t axis : permutation) {
    shape.push_back(term.shape[axis]);
    if (term.shape[axis] != 1) moved.push_back(axis);
  }
  if (std::is_sorted(moved.begin(), moved.end())) return Reshape(x, shape);
  if (term.op != Primitive::kTranspose)
    return Add({Primitive::kTranspose, term.dtype, shape, {x}, permutation});
  Shape composed;
  for (int64_t axis : permutation) composed.push_back(term.data[axis]);
  return Transpose(term.operands[0], composed);
}

TermId Graph::Slice(TermId x, const Shape& starts, const Shape& steps, const Shape& shape) {
  const Term& term = terms_[x];
  if (term.shape == shape) return x;
  if (ElementCount(shape) > 0 && terms_[SkipViews(x)].size() == 1)
    return Broadcast(Reshape(SkipViews(x), {}), shape);
  Shape data = starts;
  data.insert(data.end(), steps.begin(), steps.end());
  return Add({Primitive::kSlice, term.dtype, shape, {x}, std::move(data)});
}

TermId Graph::Concat(const TermIds& pieces, int axis) {
  Term term{Primitive::kConcat, terms_[pieces[0]].dtype, terms_[pieces[0]].shape, {}, {axis}};
  term.shape[axis] = 0;
  for (TermId piece : pieces) {
    term.shape[axis] += terms_[piece].shape[axis];
    if (terms_[piece].size() > 0) term.operands.push_back(piece);
  }
  meter_.Work(std::ssize(pieces) / 16).IgnoreError();
  return term.operands.size() == 1 ? term.operands[0] : Add(std::move(term));
}

// Each chunk starts from the sum of those before it, which is a shorter scan of the chunks' totals.
TermId Graph::Scan(TermId x, bool exclusive, bool reverse) {
  const Term& term = terms_[x];
  if (term.size() == 0) return x;
  if (ElementBytes(term.dtype) == 1)
    return Cast(Scan(Cast(x, DType::kInt32), exclusive, reverse), term.dtype);
  using enum ScanKernel::Mode;
  const auto data = [&](ScanKernel::Mode mode) {
    return Shape{static_cast<int64_t>(mode), reverse ? 1 : 0};
  };
  TermIds operands = {x};
  if (term.shape[1] > ScanKernel::kChunk) {
    const Shape shape = {term.shape[0], CeilDiv(term.shape[1], ScanKernel::kChunk), term.shape[2]};
    const TermId totals = Add({Primitive::kScan, WideDType(term.dtype), shape, {x}, data(kTotals)});
    operands.push_back(Scan(totals, /*exclusive=*/true, reverse));
  }
  return Add({Primitive::kScan, term.dtype, term.shape, operands,
              data(exclusive ? kExclusive : kInclusive)});
}

TermId Graph::Reduce(Primitive op, TermId x, const Shape& shape) {
  const Term& term = terms_[x];
  if (term.shape == shape) return x;
  if (term.size() == 0) {
    using Limits = std::numeric_limits<double>;
    const double extreme = op == Primitive::kMax ? -Limits::infinity() : Limits::infinity();
    return Filled(
        op == Primitive::kSum ? 0 : (op == Primitive::kMean ? Limits::quiet_NaN() : extreme),
        term.dtype, shape);
  }
  return Add({op, term.dtype, shape, {ElementBytes(term.dtype) == 1 ? Cast(x, DType::kInt32) : x}});
}

TermId Graph::Matmul(TermId a, TermId b) {
  Shape shape = terms_[a].shape;
  const int64_t depth = std::exchange(shape.back(), terms_[b].shape.back());
  if (depth == 0) return Filled(0, terms_[a].dtype, shape);
  return Add({Primitive::kMatmul, ComputeDType(terms_[a].dtype), shape, {a, b}});
}

DType Graph::FactorDType(DType dtype) const {
  if (std::ranges::count(matmul_halves_, dtype) > 0) return dtype;
  return IsFloat(dtype) ? ComputeDType(dtype) : DType::kInt64;
}

absl::Status Graph::RoundInsideProducts(std::span<const TermId> wanted) {
  if (matmul_halves_.empty()) return absl::OkStatus();
  ScopedHeap temporaries(meter_);
  FANFOLD_RETURN_IF_ERROR(temporaries.Hold(size() * sizeof(int)));
  std::vector<int> uses(size());
  for (TermId term : wanted) ++uses[term];
  for (TermId id = size() - 1; id >= 0; --id) {
    FANFOLD_RETURN_IF_ERROR(meter_.Work());
    if (uses[id] == 0) continue;
    for (TermId operand : terms_[id].operands) ++uses[operand];
  }
  for (TermId id = 0; id < size(); ++id) {
    Term& cast = terms_[id];
    if (uses[id] == 0 || cast.op != Primitive::kCast || !IsHalf(cast.dtype)) continue;
    const Term& product = terms_[cast.operands[0]];
    if (product.op == Primitive::kMatmul && uses[cast.operands[0]] == 1 &&
        product.dtype != cast.dtype && terms_[product.operands[0]].dtype == cast.dtype)
      cast = {product.op, cast.dtype, product.shape, product.operands, {}, product.origin};
  }
  return absl::OkStatus();
}

TermId Graph::Gather(TermId table, TermId indices) {
  const Term& term = terms_[table];
  // Converting only the chosen rows spares a pass over the whole table.
  const Term& source = term.op == Primitive::kReshape ? terms_[term.operands[0]] : term;
  if (source.op == Primitive::kCast && IsHalf(terms_[source.operands[0]].dtype) &&
      terms_[source.operands[0]].op == Primitive::kLoad) {
    return Cast(Gather(Reshape(source.operands[0], term.shape), indices), term.dtype);
  }
  const Shape shape = {terms_[indices].size(), term.shape[1]};
  return Add({Primitive::kGather, term.dtype, shape, {table, indices}});
}

TermId Graph::ScatterAdd(TermId table, TermId indices, TermId updates) {
  if (terms_[updates].size() == 0) return table;
  return Add({Primitive::kScatterAdd,
              terms_[table].dtype,
              terms_[table].shape,
              {table, indices, updates}});
}

}  // namespace fanfold::kernels
