// The JSON that `fanfold --json` prints for tensors.

#ifndef FANFOLD_CLIENT_CLI_FORMATS_JSON_H_
#define FANFOLD_CLIENT_CLI_FORMATS_JSON_H_

#include "client/cli/formats/contents.h"

namespace fanfold::cli {

// Reads {"outputs": [TENSOR, ...]} or one TENSOR, each as TensorToJson gives it. A null output
// keeps its position, and gives no entry.
FileContents ReadJson(std::string_view text);

// Writes one line. An empty Tensor() is null, and the names are left out.
std::vector<Bytes> WriteJson(const std::vector<NamedTensor>& tensors);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_FORMATS_JSON_H_
