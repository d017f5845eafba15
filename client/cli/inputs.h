// Operands as they are typed: literals, files and resident names. The path "-" is standard input.
// Each function throws an Error that names the file.

#ifndef FANFOLD_CLIENT_CLI_INPUTS_H_
#define FANFOLD_CLIENT_CLI_INPUTS_H_

#include <optional>
#include <string>
#include <vector>

#include "fanfold/job.h"
#include "fanfold/operand.h"

namespace fanfold::cli {

// A checkpoint is read as one namespace: `name_space` if the file has it, or else its only one.

// A literal, FILE, FILE:NAME or @NAME. With `dtype`, the result is a Tensor of that dtype.
Operand ReadOperand(const std::string& text, const std::string& name_space,
                    std::optional<DType> dtype = std::nullopt);

// Every tensor of a file that names them. A float `dtype` converts only the floats, and any other
// only the integers, so that a model's counters and masks stay as they are.
Tensors ReadAll(const std::string& path, const std::string& name_space, std::optional<DType> dtype);

// Plain numbers travel inside the request, which is bounded. So a large table becomes a tensor: of
// the first float dtype among the operands if it has floats, and otherwise of its default dtype.
void TypeLargeTables(std::vector<Operand>& operands);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_INPUTS_H_
