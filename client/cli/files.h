// Reading and writing .npy files. The path "-" is standard input or output. Each function throws an
// Error that names the file.

#ifndef FANFOLD_CLIENT_CLI_FILES_H_
#define FANFOLD_CLIENT_CLI_FILES_H_

#include <string>
#include <vector>

#include "fanfold/tensor.h"

namespace fanfold::cli {

Tensor LoadNpy(const std::string& path);

// Refuses paths that SaveAll plainly could not write, so that a request need not be run in vain.
void CheckWritable(const std::vector<std::string>& paths);

struct OutputFile {
  std::string path;
  Tensor tensor;
};

// Replaces all of the files or none, and leaves no partial one, even on Ctrl-C. A pipe or a device
// can only be written in place; that is done first.
void SaveAll(const std::vector<OutputFile>& files);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_FILES_H_
