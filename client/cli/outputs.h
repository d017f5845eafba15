// Writing results to files, each in the format that its name asks for. The path "-" is standard
// output. Each function throws an Error that names the file.

#ifndef FANFOLD_CLIENT_CLI_OUTPUTS_H_
#define FANFOLD_CLIENT_CLI_OUTPUTS_H_

#include <string>
#include <vector>

#include "client/cli/formats/contents.h"

namespace fanfold::cli {

// Whether the file's format can take all of a request's results.
bool TakesSeveral(const std::string& path);

// Refuses paths that SaveAll plainly could not write, so that a request need not be run in vain.
void CheckWritable(const std::vector<std::string>& paths);

struct OutputFile {
  std::string path;
  // One tensor, unless the format can hold several.
  std::vector<NamedTensor> tensors;
};

// Replaces all of the files or none, and leaves no partial one, even on Ctrl-C. A pipe or a device
// can only be written in place; that is done first.
void SaveAll(const std::vector<OutputFile>& outputs);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_OUTPUTS_H_
