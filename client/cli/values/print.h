// Tensors as text. A float gets the fewest digits that read back as the same value.

#ifndef FANFOLD_CLIENT_CLI_VALUES_PRINT_H_
#define FANFOLD_CLIENT_CLI_VALUES_PRINT_H_

#include <string>

#include "fanfold/tensor.h"

namespace fanfold::cli {

// The element at a row-major position.
std::string FormatElement(const Tensor& tensor, int64_t index);

// Nested lists with a row on each line. Past 1,000 elements, it shows only the ends of each axis.
std::string FormatTensor(const Tensor& tensor);

// {"dtype": ..., "shape": ..., "values": nested lists}, or null for no tensor. JSON has no NaN or
// infinity, so those are the strings "nan", "inf" and "-inf".
std::string TensorToJson(const Tensor& tensor);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_VALUES_PRINT_H_
