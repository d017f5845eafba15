// NumPy's .npz format: a zip archive of .npy files.

#ifndef FANFOLD_CLIENT_CLI_FORMATS_NPZ_H_
#define FANFOLD_CLIENT_CLI_FORMATS_NPZ_H_

#include "client/cli/formats/contents.h"

namespace fanfold::cli {

// Stored or deflated. An array's size is checked against the archive's before memory is taken.
FileContents ReadNpz(const Bytes& file);

// Uncompressed, as numpy.savez writes it.
std::vector<Bytes> WriteNpz(const std::vector<NamedTensor>& tensors);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_FORMATS_NPZ_H_
