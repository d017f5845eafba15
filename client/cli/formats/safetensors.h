// The safetensors format, which a server's checkpoints use too.

#ifndef FANFOLD_CLIENT_CLI_FORMATS_SAFETENSORS_H_
#define FANFOLD_CLIENT_CLI_FORMATS_SAFETENSORS_H_

#include "client/cli/formats/contents.h"

namespace fanfold::cli {

// Tensors point into `file`. A checkpoint's checksum is verified, and its entries are named by
// their keys, NAMESPACE/NAME.
FileContents ReadSafetensors(const Bytes& file);

std::vector<Bytes> WriteSafetensors(const std::vector<NamedTensor>& tensors);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_FORMATS_SAFETENSORS_H_
