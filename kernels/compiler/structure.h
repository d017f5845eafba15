// A program's graph, checked without regard to dtypes and shapes.

#ifndef FANFOLD_KERNELS_COMPILER_STRUCTURE_H_
#define FANFOLD_KERNELS_COMPILER_STRUCTURE_H_

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/common/compile_meter.h"
#include "kernels/core/program.h"
#include "kernels/ops/op.h"

namespace fanfold::kernels {

// Values are numbered: the inputs first, then each node's outputs.
struct Structure {
  static constexpr int kOmitted = -1;  // The operand for a gradient's omitted upstream.

  struct CheckedNode {
    const Op* op = nullptr;  // Null for a gradient.
    absl::InlinedVector<int, 2> operands;
    int first_result = 0;

    // The attribute that the last operand stands for, if any.
    std::string_view operand_attribute;

    // The rank of the operand that holds indices, if there is one. Tracing sets it.
    std::optional<int> index_rank;
  };

  std::vector<CheckedNode> nodes;  // In the program's order.
  std::vector<int> order;          // The nodes, each after those that it uses.
  std::vector<int> outputs;
  int value_count = 0;
  std::vector<std::string> labels;  // By node.
  std::vector<bool> live;           // By node: whether an output or an update depends on it.
  std::vector<int> shape_inputs;    // Inputs whose elements some shape depends on.
};

// Returns the error for a program with more than kMaxNodes nodes.
absl::Status TooManyNodes(const Node& first_extra, size_t count);

// Refuses unknown ops and attributes, names that are undefined or defined twice, and cycles. The
// result's heap stays counted in `meter`.
absl::StatusOr<Structure> CheckStructure(const Program& program, std::span<const Input> inputs,
                                         CompileMeter& meter);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_STRUCTURE_H_
