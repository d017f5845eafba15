// Tensors as text. A float gets the fewest digits that read back as the same value.

#ifndef FANFOLD_CLIENT_CPP_API_PRINT_H_
#define FANFOLD_CLIENT_CPP_API_PRINT_H_

#include <string>

#include "fanfold/tensor.h"

namespace fanfold::internal {

// The element at a row-major position.
std::string FormatElement(const Tensor& tensor, int64_t index);

// {"dtype": ..., "shape": ..., "values": nested lists}, or null for no tensor. JSON has no NaN or
// infinity, so those are the strings "nan", "inf" and "-inf".
std::string TensorToJson(const Tensor& tensor);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_API_PRINT_H_
