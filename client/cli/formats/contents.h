// What the readers and writers of every file format exchange. Each of them throws Error for what it
// cannot read or write, with a message that its caller puts the file's name before.

#ifndef FANFOLD_CLIENT_CLI_FORMATS_CONTENTS_H_
#define FANFOLD_CLIENT_CLI_FORMATS_CONTENTS_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "fanfold/operand.h"

namespace fanfold::cli {

// Bytes in memory, and what keeps them there.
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
  std::vector<FileEntry> items;
  // False if the format has no names. Items are then called by their positions, from 0.
  bool named = false;
  // In a checkpoint, the namespace of each item. Empty for any other file.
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
