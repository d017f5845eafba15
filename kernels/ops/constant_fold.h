// Constant folding of integers, which lets shapes be computed at compile time.

#ifndef FANFOLD_KERNELS_OPS_CONSTANT_FOLD_H_
#define FANFOLD_KERNELS_OPS_CONSTANT_FOLD_H_

#include <optional>

#include "kernels/ops/graph.h"

namespace fanfold::kernels {

// Returns the elements of a small integer term whose operands are all integer constants. Returns
// nothing for any other term, or for one that would fail, which is left to fail when it runs.
std::optional<Shape> FoldIntegers(const Graph& graph, const Term& term);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_CONSTANT_FOLD_H_
