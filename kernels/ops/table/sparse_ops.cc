// Ops that read or add to the rows that indices choose.

#include <algorithm>

#include "kernels/ops/op_call.h"

namespace fanfold::kernels {
namespace {

// The operand x as a table of rows, and the row that each index tuple names.
struct RowChoice {
  Shape table;     // {rows, width}
  Shape selected;  // The shape of what the indices select from x.
  int64_t count = 0;
  // The checked row numbers. They are a private copy, which the client cannot change.
  TermId rows = 0;
};

// The last axis of c[1] holds coordinates along the first axes of c[0].
RowChoice ChooseRows(const OpCall& c) {
  const Shape& shape = c[0].shape();
  const Shape& indices = c[1].shape();
  if (indices.empty() || indices.back() > c[0].rank()) {
    c.Fail("indices of shape ", FormatShape(indices), " must end in an axis of at most ",
           c[0].rank(), " coordinates, to index shape ", FormatShape(shape));
    return {};
  }
  const Shape indexed(shape.begin(), shape.begin() + indices.back());
  RowChoice choice{{ElementCount(indexed), ElementCount(std::span(shape).subspan(indexed.size()))},
                   {indices.begin(), indices.end() - 1}};
  choice.count = ElementCount(choice.selected);
  choice.selected.insert(choice.selected.end(), shape.begin() + indexed.size(), shape.end());
  if (choice.count > 0 && choice.table[0] == 0)
    c.Fail("an index is out of range: shape ", FormatShape(shape), " is empty");
  if (!c.CheckShape(choice.selected)) return {};
  const Value checked =
      c.Elementwise(Primitive::kCheckIndex, {Cast(c[1], DType::kInt64), c.List(indexed)});
  choice.rows =
      Reshape(ReduceOver("sum", checked * c.List(DenseStrides(indexed)), {-1}), {choice.count})
          .term();
  return choice;
}

Value GatherNd(OpCall& c) {
  const RowChoice choice = ChooseRows(c);
  if (c.failed()) return c[0];
  Graph& graph = c.graph();
  return c.Wrap(graph.Reshape(graph.Gather(graph.Reshape(c[0].term(), choice.table), choice.rows),
                              choice.selected));
}

Value ScatterNdAdd(OpCall& c) {
  const RowChoice choice = ChooseRows(c);
  if (c.failed()) return c[0];
  if (!BroadcastsTo(c[2].shape(), choice.selected)) {
    return c.Fail("updates of shape ", FormatShape(c[2].shape()), " do not fit the shape ",
                  FormatShape(choice.selected), " that the indices select");
  }
  Graph& graph = c.graph();
  const TermId updates =
      graph.Reshape(graph.Broadcast(c[2].term(), choice.selected), {choice.count, choice.table[1]});
  const TermId sum =
      graph.ScatterAdd(graph.Reshape(c[0].term(), choice.table), choice.rows, updates);
  return c.Wrap(graph.Reshape(sum, c[0].shape()));
}

Value ScatterIntoZeros(const Shape& shape, Value indices, Value updates) {
  return Apply("scatter_nd_add", {Zeros(updates, shape), indices, updates});
}

// Takes x as a table whose rows are the axes after `axis`. The indices are repeated for each
// position along the axes before it.
Value Gather(OpCall& c) {
  const int axis = c.Axis(c.Get<int64_t>("axis", 0), c[0].rank());
  if (c.failed()) return c[0];
  const Shape& shape = c[0].shape();
  Shape result(shape.begin(), shape.begin() + axis);
  const int64_t outer = ElementCount(result), count = ElementCount(c[1].shape());
  result.insert(result.end(), c[1].shape().begin(), c[1].shape().end());
  result.insert(result.end(), shape.begin() + axis + 1, shape.end());
  if (!c.CheckShape(result)) return c[0];
  Value rows = CheckedIndices(c, c[1], shape[axis]);
  if (outer != 1) {
    const Value first = c.Wrap(c.graph().Iota({outer, 1}), DType::kInt64);
    rows = first * c.List({shape[axis]}) + Reshape(rows, {count});
  }
  const Shape table = {outer * shape[axis], ElementCount(std::span(shape).subspan(axis + 1))};
  return Reshape(Apply("gather_nd", {Reshape(c[0], table), Reshape(rows, {outer * count, 1})}),
                 result);
}

// The ids need not be sorted.
Value SegmentSum(OpCall& c) {
  const Shape& shape = c[0].shape();
  const Shape& ids = c[1].shape();
  if (ids.size() > shape.size() || !std::equal(ids.begin(), ids.end(), shape.begin())) {
    return c.Fail("ids of shape ", FormatShape(ids), " must match the first axes of shape ",
                  FormatShape(shape));
  }
  Shape result = {c.RequireSize("num_segments")};
  result.insert(result.end(), shape.begin() + ids.size(), shape.end());
  return ScatterIntoZeros(result, ExpandDims(c[1], -1), c[0]);
}

}  // namespace

std::vector<Op> SparseOps() {
  const Operand indices = {"indices", Operand::Role::kIndex};
  return {
      {"gather", {"x", indices}, Domain::kAny, {"axis"}, Gather},
      {"gather_nd",
       {"x", indices},
       Domain::kAny,
       {},
       GatherNd,
       [](const OpCall& c, Value g, Value, int) {
         return ScatterIntoZeros(c[0].shape(), c[1], g);
       }},
      {"scatter_nd_add",
       {"x", indices, "updates"},
       Domain::kNumbers,
       {},
       ScatterNdAdd,
       [](const OpCall& c, Value g, Value, int i) {
         return i == 0 ? g : Apply("gather_nd", {g, c[1]});
       }},
      {"segment_sum",
       {"x", {"ids", Operand::Role::kIndex}},
       Domain::kNumbers,
       {"num_segments"},
       SegmentSum},
  };
}

}  // namespace fanfold::kernels
