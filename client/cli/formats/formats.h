// Choosing a file's format: by its content for reading, and by its name for writing.

#ifndef FANFOLD_CLIENT_CLI_FORMATS_FORMATS_H_
#define FANFOLD_CLIENT_CLI_FORMATS_FORMATS_H_

#include "client/cli/formats/contents.h"

namespace fanfold::cli {

enum class Format { kNpy, kNpz, kSafetensors, kJson, kCsv, kTsv };

// Whether the name has the ending of a format, ours or another tool's.
bool HasKnownEnding(const std::string& path);

// Whether a file that begins with these bytes could be of a format that Decode reads.
bool CouldBeReadable(std::string_view start);

// `path` only improves the message for a file of no readable format.
FileContents Decode(const Bytes& file, const std::string& path);

// The format that the ending names, or .npy if it names none. Throws Error for another tool's.
Format FormatToWrite(const std::string& path);

bool HoldsSeveral(Format format);

// Returns the file's bytes, in pieces. Adds to `notes` if the format loses something of the
// tensors. A Tensor() is left out, except from JSON.
std::vector<Bytes> Encode(Format format, std::vector<NamedTensor> tensors,
                          std::vector<std::string>& notes);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_FORMATS_FORMATS_H_
