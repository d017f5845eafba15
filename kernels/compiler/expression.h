// Builds the kernel that computes one stored term from others. At this stage, a slot's number is
// that of the term it holds.

#ifndef FANFOLD_KERNELS_COMPILER_EXPRESSION_H_
#define FANFOLD_KERNELS_COMPILER_EXPRESSION_H_

#include <vector>

#include "kernels/compiler/storage.h"
#include "kernels/core/plan.h"
#include "kernels/ops/graph.h"

namespace fanfold::kernels {

// The axes that the kernel of `term` iterates over.
Shape IterationShape(const Graph& graph, TermId term);

// Returns the kernel for `term`, which is not a concat. A fused kernel's axes are not yet merged,
// and the `bits` of a kCheckIndex hold its term.
Kernel KernelOf(const Graph& graph, const Storage& storage, TermId term);

// Returns the fused kernel that writes one piece of an assembled term, as ForEachPiece gives it.
Kernel KernelOfPiece(const Graph& graph, const Storage& storage, TermId term, TermId piece,
                     int64_t offset);

// Returns the index of an equal input or instruction in the kernel, and first adds it if there is
// none.
int Intern(FusedKernel& kernel, const Access& input);
int Intern(FusedKernel& kernel, const Instruction& instruction);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_EXPRESSION_H_
