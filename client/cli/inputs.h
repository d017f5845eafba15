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

// From a checkpoint, these functions read one namespace: `name_space` if the file has it, or else
// the file's only namespace.

// Reads a literal, FILE, FILE:NAME or @NAME. With `dtype`, the result is a Tensor of that dtype.
Operand ReadOperand(const std::string& text, const std::string& name_space,
                    std::optional<DType> dtype = std::nullopt);

// Reads every tensor of a file whose format has names. A float `dtype` converts only the floats,
// and any other `dtype` only the integers, so that a model's counters and masks stay as they are.
Tensors ReadAll(const std::string& path, const std::string& name_space, std::optional<DType> dtype);

// Converts each large table of plain numbers to a tensor, since plain numbers travel inside the
// request, whose size is limited. A table of floats takes the first float dtype among the operands,
// if there is one. Any other table takes its default dtype.
void TypeLargeTables(std::vector<Operand>& operands);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_INPUTS_H_
