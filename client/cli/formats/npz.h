// NumPy's .npz format: a zip archive of .npy files.

#ifndef FANFOLD_CLIENT_CLI_FORMATS_NPZ_H_
#define FANFOLD_CLIENT_CLI_FORMATS_NPZ_H_

#include "client/cli/formats/contents.h"

namespace fanfold::cli {

// Reads members that are stored or deflated. An array's size is checked against the archive's
// before its memory is allocated.
FileContents ReadNpz(const Bytes& file);

// Writes an uncompressed archive, as numpy.savez does.
std::vector<Bytes> WriteNpz(const std::vector<NamedTensor>& tensors);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_FORMATS_NPZ_H_
