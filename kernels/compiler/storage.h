// Chooses which terms are stored in memory. The rest are computed in registers, inside the kernels
// that use them.

#ifndef FANFOLD_KERNELS_COMPILER_STORAGE_H_
#define FANFOLD_KERNELS_COMPILER_STORAGE_H_

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/ops/graph.h"

namespace fanfold::kernels {

// Returns the term whose memory holds a dense `term`: the term itself, under any reshape.
TermId StorageOf(const Graph& graph, TermId term);

// Whether a reshape does more than add and remove axes of size 1, and so cannot be fused through.
bool RegroupsAxes(const Graph& graph, TermId term);

// Whether operand `i` of an assembled term is a piece, which is written into the term's own memory.
constexpr bool IsPiece(Primitive op, size_t i) {
  return op == Primitive::kConcat || (op == Primitive::kScatterAdd && i == 0);
}

// Whether a term's elements are in memory before any kernel runs.
inline bool IsInputOrConstant(const Term& term) {
  return term.op == Primitive::kLoad || (term.op == Primitive::kConstant && !IsFloat(term.dtype));
}

struct Storage {
  // Where a term's dense elements lie: in its own slot, or within that of an assembled term.
  struct Home {
    TermId slot = 0;
    int64_t offset = 0;
  };

  // By term. Each stored term is an expression of bounded size over earlier ones. A piece that has
  // to be stored anyway, and that nothing else uses, has its home in the term that it is part of.
  std::vector<bool> stored;
  std::vector<Home> homes;
};

// Terms that `wanted` does not depend on are not stored. The caller counts the result's heap.
absl::StatusOr<Storage> ChooseStorage(const Graph& graph, std::span<const TermId> wanted,
                                      bool fuse);

// Calls visit(piece, offset) for each piece of an assembled term, with the position of the piece's
// first element in the term.
template <typename Visitor>
void ForEachPiece(const Graph& graph, const Term& term, Visitor visit) {
  const int64_t axis = term.op == Primitive::kConcat ? term.data[0] : 0;
  const int64_t stride = DenseStrides(term.shape)[axis];
  int64_t offset = 0;
  for (size_t i = 0; i < term.operands.size() && IsPiece(term.op, i); ++i) {
    visit(term.operands[i], offset);
    offset += graph[term.operands[i]].shape[axis] * stride;
  }
}

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_STORAGE_H_
