// Sums whose terms are mostly zeros, as the gradients of gathers and slices are. They are rewritten
// so that those zeros are never stored or added.

#ifndef FANFOLD_KERNELS_OPS_SPARSE_SUMS_H_
#define FANFOLD_KERNELS_OPS_SPARSE_SUMS_H_

#include <optional>

#include "kernels/ops/graph.h"

namespace fanfold::kernels {

// Returns the sum of float terms of one shape, or nothing if it is no sparser than AddN's. Slices
// that were padded with zeros, and do not overlap, become one concat. Scatters into zeros become a
// scatter into the sum of the other terms.
std::optional<TermId> AddSparsely(Graph& graph, const TermIds& terms);

// If `x` adds or subtracts a multiple of a scatter into zeros, as a step of SGD on a table of
// embeddings does, returns a scatter into its other operand. Otherwise returns `x`.
TermId ScatterChange(Graph& graph, TermId x);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_SPARSE_SUMS_H_
