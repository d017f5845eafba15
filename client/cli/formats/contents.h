// The types that the readers and writers of every file format use. A reader or writer throws Error
// for what it cannot handle, and its caller adds the file's name to the message.

#ifndef FANFOLD_CLIENT_CLI_FORMATS_CONTENTS_H_
#define FANFOLD_CLIENT_CLI_FORMATS_CONTENTS_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "fanfold/operand.h"

namespace fanfold::cli {

// Bytes in memory, and the owner that keeps them alive.
struct Bytes {
  static Bytes Of(std::string text) {
    const auto owner = std::make_shared<const std::string>(std::move(text));
    return {*owner, owner};
  }
  static Bytes Of(const Tensor& tensor) {
    return {{reinterpret_cast<const char*>(tensor.bytes().data()), tensor.bytes().size()},
            tensor.owner()};
  }

  std::string_view view;
  std::shared_ptr<const void> owner;
};

// One tensor of a file. It is decoded on demand, so picking one costs nothing for the others.
struct FileEntry {
  std::string name;
  // Gives a Tensor, or a Plain where the format has no dtypes.
  std::function<Operand()> read;
};

struct FileContents {
  std::vector<FileEntry> entries;
  // False if the format has no names. Entries are then called by their positions, from 0.
  bool named = false;
  // In a checkpoint, the namespace of each entry. Empty for any other file.
  std::vector<std::string> name_spaces;
  // Choices that the reader made and that the user should know of.
  std::vector<std::string> notes;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_FORMATS_CONTENTS_H_
