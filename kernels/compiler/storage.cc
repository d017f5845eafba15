#include "kernels/compiler/storage.h"

#include "base/status.h"

namespace fanfold::kernels {
namespace {

// The most operations in one stored term's expression.
constexpr int kMaxExpressionSize = 32;

// An expression up to this size is computed again by each user, which costs less than a trip to
// memory.
constexpr int kMaxRecomputedSize = 4;
constexpr int kMaxRecomputedScalarSize = 16;

// A slow function is stored first if a broadcast would repeat it this many times.
constexpr int64_t kSlowRepeats = 32;

bool IsSlow(const Graph& graph, const Term& term) {
  using enum Primitive;
  const Primitive op = term.op;
  return IsTranscendental(op) || op == kPow || op == kFloorDiv || op == kFloorMod ||
         op == kRandom || (op == kCast && graph[term.operands[0]].op == kIota);
}

// A summary of the code that a term would add to a user's kernel.
struct Expression {
  int size = 0;
  bool slow = false;
};

// Returns the term under any views. That is the one to store, since the views may be far larger.
TermId BeneathViews(const Graph& graph, const std::vector<bool>& stored, TermId term) {
  while (!stored[term] && IsView(graph[term].op)) term = graph[term].operands[0];
  return term;
}

// Marks what must be stored whatever it costs, and counts each term's uses.
absl::StatusOr<std::vector<int>> MarkRequired(const Graph& graph, std::span<const TermId> wanted,
                                              std::vector<bool>& stored) {
  std::vector<int> uses(graph.size());
  for (TermId term : wanted) {
    if (graph[term].size() == 0) continue;
    stored[term] = true;
    ++uses[term];
  }
  for (TermId id = graph.size() - 1; id >= 0; --id) {
    FANFOLD_RETURN_IF_ERROR(graph.meter().Work());
    if (uses[id] == 0) continue;
    const Term& term = graph[id];
    if (term.op == Primitive::kLoad || IsReduction(term.op) || IsOpaque(term.op)) stored[id] = true;
    // A check runs over its indices' own shape, so that a kernel knows a bad one's position.
    if (term.op == Primitive::kCheckIndex) stored[id] = true;
    if (term.op == Primitive::kConstant && term.size() > 1) stored[id] = true;
    for (int i = 0; i < term.operands.size(); ++i) {
      TermId operand = term.operands[i];
      ++uses[operand];
      if (IsPiece(term.op, i)) continue;
      if (term.op == Primitive::kMatmul) {  // It reads its operands through strides.
        while (IsView(graph[operand].op) && !RegroupsAxes(graph, operand))
          operand = graph[operand].operands[0];
      }
      if (IsOpaque(term.op) || RegroupsAxes(graph, id)) stored[StorageOf(graph, operand)] = true;
    }
  }
  return uses;
}

absl::StatusOr<std::vector<Storage::Home>> ChooseHomes(const Graph& graph,
                                                       const std::vector<int>& uses) {
  std::vector<Storage::Home> homes(graph.size());
  for (TermId id = 0; id < graph.size(); ++id) homes[id] = {id};
  for (TermId id = graph.size() - 1; id >= 0; --id) {
    const Term& term = graph[id];
    FANFOLD_RETURN_IF_ERROR(graph.meter().Work(1 + std::ssize(term.operands) / 16));
    if (uses[id] == 0 || !IsAssembled(term.op)) continue;
    const bool contiguous = term.op != Primitive::kConcat ||
                            ElementCount(std::span(term.shape).first(term.data[0])) == 1;
    if (!contiguous) continue;
    ForEachPiece(graph, term, [&](TermId piece, int64_t offset) {
      const TermId source = StorageOf(graph, piece);
      const Primitive op = graph[source].op;
      const bool stored =
          IsOpaque(op) || (IsElementwise(op) && !IsLeaf(op) && RegroupsAxes(graph, piece));
      if (stored && uses[piece] == 1 && uses[source] == 1)
        homes[source] = {homes[id].slot, homes[id].offset + offset};
    });
  }
  return homes;
}

}  // namespace

TermId StorageOf(const Graph& graph, TermId term) {
  return graph[term].op == Primitive::kReshape ? graph[term].operands[0] : term;
}

bool RegroupsAxes(const Graph& graph, TermId term) {
  return graph[term].op == Primitive::kReshape &&
         Squeeze(graph[term].shape) != Squeeze(graph[graph[term].operands[0]].shape);
}

absl::StatusOr<Storage> ChooseStorage(const Graph& graph, std::span<const TermId> wanted,
                                      bool fuse) {
  ScopedHeap temporaries(graph.meter());
  FANFOLD_RETURN_IF_ERROR(temporaries.Hold(graph.size() * (1 + sizeof(int) + sizeof(Expression))));
  std::vector<bool> stored(graph.size());
  FANFOLD_ASSIGN_OR_RETURN(const std::vector<int> uses, MarkRequired(graph, wanted, stored));
  std::vector<Expression> expressions(graph.size());
  const auto source = [&](TermId term) { return BeneathViews(graph, stored, term); };
  const auto fused = [&](TermId term) {
    return stored[source(term)] ? Expression() : expressions[source(term)];
  };

  for (TermId id = 0; id < graph.size(); ++id) {
    const Term& term = graph[id];
    FANFOLD_RETURN_IF_ERROR(graph.meter().Work());
    if (uses[id] == 0 || IsLeaf(term.op) || IsAssembled(term.op)) continue;
    int size = 1;
    for (TermId operand : term.operands) {
      if (fused(operand).slow && term.size() / graph[operand].size() >= kSlowRepeats)
        stored[source(operand)] = true;
      size += fused(operand).size;
    }
    Expression& own = expressions[id] = {1, IsSlow(graph, term)};
    for (TermId operand : term.operands) {
      if (size > kMaxExpressionSize && fused(operand).size > 1) stored[source(operand)] = true;
      own.size += fused(operand).size;
      own.slow |= fused(operand).slow;
    }
    const bool costly =
        fused(id).slow ||
        fused(id).size > (term.size() == 1 ? kMaxRecomputedScalarSize : kMaxRecomputedSize);
    if ((uses[id] > 1 && costly) || (!fuse && IsElementwise(term.op))) stored[source(id)] = true;
  }
  FANFOLD_ASSIGN_OR_RETURN(std::vector<Storage::Home> homes, ChooseHomes(graph, uses));
  return Storage{std::move(stored), std::move(homes)};
}

}  // namespace fanfold::kernels
