#include "kernels/ops/sparse_sums.h"

#include <algorithm>
#include <map>

namespace fanfold::kernels {
namespace {

// A scatter into zeros, without the zeros.
struct Rows {
  Shape table;
  TermId indices, updates;
};

// Looks through a reshape, and through up to `depth` negations and products with one number.
std::optional<Rows> AsRows(Graph& graph, TermId x, int depth) {
  const Term& term = graph[graph[x].op == Primitive::kReshape ? graph[x].operands[0] : x];
  if (term.op == Primitive::kScatterAdd && graph.IsZero(term.operands[0]))
    return Rows{term.shape, term.operands[1], term.operands[2]};
  if (depth == 0 || (term.op != Primitive::kNeg && term.op != Primitive::kMul)) return std::nullopt;
  const bool scales = term.op == Primitive::kMul;
  const int sparse = scales && graph[term.operands[0]].size() == 1 ? 1 : 0;
  if (scales && graph[term.operands[1 - sparse]].size() != 1) return std::nullopt;
  std::optional<Rows> rows = AsRows(graph, term.operands[sparse], depth - 1);
  if (!rows) return std::nullopt;
  TermIds operands = {rows->updates};
  if (scales) operands.push_back(graph.Reshape(term.operands[1 - sparse], {}));
  rows->updates = graph.Elementwise(term.op, term.dtype, operands);
  return rows;
}

TermId AddRows(Graph& graph, TermId base, const Rows& rows) {
  const TermId table = graph.Reshape(base, rows.table);
  return graph.Reshape(graph.ScatterAdd(table, rows.indices, rows.updates), graph[base].shape);
}

// Takes the terms that are concats along the same axis as the first such term, as long as only one
// is nonzero at each position, and puts a single concat in their place. Returns whether it did.
bool JoinPaddedSlices(Graph& graph, TermIds& terms) {
  std::optional<int64_t> axis;
  std::map<int64_t, TermId> pieces;  // By start.
  const auto end_of = [&](const auto& piece) {
    return piece.first + graph[piece.second].shape[*axis];
  };
  // A padded slice has one piece that is not zeros.
  const auto take = [&](const Term& term) {
    if (term.op != Primitive::kConcat || term.operands.size() > 3 ||
        term.data[0] != axis.value_or(term.data[0]))
      return false;
    std::optional<std::pair<int64_t, TermId>> found;
    int64_t start = 0;
    for (TermId piece : term.operands) {
      if (!graph.IsZero(piece) && std::exchange(found, std::pair(start, piece))) return false;
      start += graph[piece].shape[term.data[0]];
    }
    if (!found) return false;
    axis = term.data[0];
    const auto next = pieces.lower_bound(found->first);
    if ((next != pieces.end() && next->first < end_of(*found)) ||
        (next != pieces.begin() && end_of(*std::prev(next)) > found->first))
      return false;
    pieces.insert(*found);
    return true;
  };
  TermIds others;
  for (TermId term : terms) {
    graph.meter().Work().IgnoreError();
    if (!take(graph[term])) others.push_back(term);
  }
  if (pieces.size() < 2) return false;

  const Term& whole = graph[terms[0]];
  TermIds joined;
  int64_t end = 0;
  const auto pad_to = [&](int64_t start) {
    Shape gap = whole.shape;
    gap[*axis] = start - end;
    if (start > end) joined.push_back(graph.Filled(0, whole.dtype, gap));
  };
  for (const auto& piece : pieces) {
    pad_to(piece.first);
    joined.push_back(piece.second);
    end = end_of(piece);
  }
  pad_to(whole.shape[*axis]);
  others.push_back(graph.Concat(joined, static_cast<int>(*axis)));
  terms = std::move(others);
  return true;
}

}  // namespace

std::optional<TermId> AddSparsely(Graph& graph, const TermIds& terms) {
  const Term& whole = graph[terms[0]];
  TermIds dense, indices, updates;
  Shape table;
  for (TermId term : terms) {
    graph.meter().Work().IgnoreError();
    const std::optional<Rows> rows = AsRows(graph, term, 0);
    if (!rows || (!table.empty() && rows->table != table)) {
      dense.push_back(term);
      continue;
    }
    table = rows->table;
    indices.push_back(rows->indices);
    updates.push_back(rows->updates);
  }
  if (!JoinPaddedSlices(graph, dense) && table.empty()) return std::nullopt;
  if (dense.empty()) dense.push_back(graph.Filled(0, whole.dtype, whole.shape));
  const TermId sum = dense.size() == 1 ? dense[0] : graph.AddN(dense);
  if (table.empty()) return sum;
  return AddRows(graph, sum, {table, graph.Concat(indices, 0), graph.Concat(updates, 0)});
}

TermId ScatterChange(Graph& graph, TermId x) {
  constexpr int kMaxFactors = 4;
  const Term& term = graph[x];
  if ((term.op != Primitive::kAdd && term.op != Primitive::kSub) ||
      graph[term.operands[0]].shape != term.shape || graph[term.operands[1]].shape != term.shape)
    return x;
  for (int sparse = 1; sparse >= (term.op == Primitive::kAdd ? 0 : 1); --sparse) {
    std::optional<Rows> rows = AsRows(graph, term.operands[sparse], kMaxFactors);
    if (!rows) continue;
    if (term.op == Primitive::kSub)
      rows->updates = graph.Elementwise(Primitive::kNeg, term.dtype, {rows->updates});
    return AddRows(graph, term.operands[1 - sparse], *rows);
  }
  return x;
}

}  // namespace fanfold::kernels
