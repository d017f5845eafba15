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

// Whether a kernel reads this operand of an opaque term through strides, and so needs no dense
// copy.
constexpr bool IsReadStrided(Primitive op, int operand) {
  return op == Primitive::kMatmul || (op == Primitive::kScatterAdd && operand == 0);
}

// Whether a term's elements are in memory before any kernel runs.
inline bool IsInputOrConstant(const Term& term) {
  return term.op == Primitive::kLoad || (term.op == Primitive::kConstant && !IsFloat(term.dtype));
}

// Returns, for each term, whether it is stored. Each stored term is an expression of bounded size
// over earlier ones. Terms that `wanted` does not depend on are not stored.
absl::StatusOr<std::vector<bool>> ChooseStored(const Graph& graph, std::span<const TermId> wanted,
                                               bool fuse);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_STORAGE_H_
