// The kernel that computes one stored term from others. Slots are numbered as the terms they hold.

#ifndef FANFOLD_KERNELS_COMPILER_EXPRESSION_H_
#define FANFOLD_KERNELS_COMPILER_EXPRESSION_H_

#include <vector>

#include "kernels/core/plan.h"
#include "kernels/ops/graph.h"

namespace fanfold::kernels {

// The axes that the kernel of `term` iterates over.
Shape IterationShape(const Graph& graph, TermId term);

// A fused kernel's axes are left unmerged, and the bits of a kCheckIndex are its term.
Kernel KernelOf(const Graph& graph, const std::vector<bool>& stored, TermId term);

// The index in the kernel of an equal input or instruction, added if there is none.
int Intern(FusedKernel& kernel, const Access& input);
int Intern(FusedKernel& kernel, const Instruction& instruction);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_EXPRESSION_H_
