// NumPy's .npy format.

#ifndef FANFOLD_CLIENT_CLI_FORMATS_NPY_H_
#define FANFOLD_CLIENT_CLI_FORMATS_NPY_H_

#include <memory>
#include <string>
#include <string_view>

#include "fanfold/tensor.h"

namespace fanfold::cli {

// Reads formats 1 to 3, in C or Fortran order and either byte order. Integers that Fanfold lacks
// are widened, and 2-byte values of no stated type are bfloat16, which ml_dtypes saves so. Throws
// Error for anything else, before it allocates for the elements. Where they need no change, the
// tensor points into `file` and holds `owner`.
Tensor ParseNpy(std::string_view file, std::shared_ptr<const void> owner = nullptr);

// Throws as ParseNpy would for a file of this size, given only a start that holds its header.
void CheckNpy(std::string_view start, uint64_t file_bytes);

// What comes before the tensor's bytes in a file. Throws Error for bfloat16, which NumPy lacks.
std::string NpyHeader(const Tensor& tensor);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_FORMATS_NPY_H_
