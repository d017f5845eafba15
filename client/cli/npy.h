// NumPy's .npy format.

#ifndef FANFOLD_CLIENT_CLI_NPY_H_
#define FANFOLD_CLIENT_CLI_NPY_H_

#include <memory>
#include <string>
#include <string_view>

#include "fanfold/tensor.h"

namespace fanfold::cli {

// Reads formats 1 to 3, in C or Fortran order and either byte order. Throws Error for anything
// else, before it allocates for the elements. Where they need no reordering, the tensor points into
// `file` and holds `owner`.
Tensor ParseNpy(std::string_view file, std::shared_ptr<const void> owner = nullptr);

// What comes before the tensor's bytes in a file. Throws Error for bfloat16, which NumPy lacks.
std::string NpyHeader(const Tensor& tensor);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_NPY_H_
