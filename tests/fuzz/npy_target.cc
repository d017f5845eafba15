// The .npy reader throws Error, or gives a tensor that survives being written and read again.

#include <algorithm>
#include <array>

#include "client/cli/formats/npy.h"
#include "fanfold/error.h"
#include "tests/fuzz/target.h"

namespace fanfold::fuzz {
namespace {

constexpr size_t kNpyPrefixBytes = 10;  // In format 1: the magic, the version and the length.

std::string NpyFile(const Tensor& tensor) {
  return cli::NpyHeader(tensor).append(reinterpret_cast<const char*>(tensor.bytes().data()),
                                       tensor.bytes().size());
}

bool RunNpy(std::string_view input) {
  Tensor tensor;
  try {
    tensor = cli::ParseNpy(input);
  } catch (const Error& error) {
    Require(error.code() == Code::kInvalidArgument, "a bad file is INVALID_ARGUMENT", error.what());
    return false;
  }
  // Neither bfloat16 nor a widened integer is written as it was read.
  if (tensor.dtype() == DType::kBFloat16) return true;
  const bool widened = std::ranges::any_of(
      std::array{"i2", "u2", "u4", "u8"},
      [&](const char* code) { return input.find(code) != std::string_view::npos; });
  const std::string written = NpyFile(tensor);
  Require(NpyFile(cli::ParseNpy(written)) == written, "a written file reads back the same");
  if (widened) return true;
  const std::string_view elements = input.substr(input.size() - tensor.bytes().size());
  std::string sorted(elements), read = NpyFile(tensor).substr(cli::NpyHeader(tensor).size());
  std::ranges::sort(sorted);
  std::ranges::sort(read);
  Require(read == sorted, "the tensor holds the file's last bytes, in some order");
  return true;
}

std::vector<std::string> NpySeeds() {
  std::vector<std::string> seeds;
  for (const DType dtype : kAllDTypes) {
    if (dtype == DType::kBFloat16) continue;
    for (const Shape& shape : {Shape{}, Shape{3}, Shape{2, 0}, Shape{2, 3, 2}}) {
      const Tensor tensor = Tensor::Empty(dtype, shape);
      for (size_t i = 0; i < tensor.bytes().size(); ++i)
        tensor.bytes()[i] = static_cast<std::byte>(i);
      seeds.push_back(NpyFile(tensor));
    }
  }
  return seeds;
}

// Changes the header's text, and keeps its length right.
void MutateNpy(std::string& input, std::string_view /*other*/, Dice& dice) {
  const size_t end = input.find('\n', kNpyPrefixBytes);
  if (end == std::string::npos || dice.OneIn(4)) return dice.Scramble(input);
  std::string header = input.substr(kNpyPrefixBytes, end - kNpyPrefixBytes);
  const auto replace = [&](std::string_view from, const std::string& to) {
    if (const size_t at = header.find(from); at != std::string::npos)
      header.replace(at, from.size(), to);
  };
  const int choice = dice.Below(8);
  if (choice == 0) replace("False", "True");
  if (choice == 1) replace("<", dice.From({">", "=", "|", ""}));
  if (choice == 2) replace("(", "(" + std::to_string(dice.Integer()) + dice.From({",", "L,"}));
  if (choice == 3) replace("(", dice.From({"(1,", "(1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,"}));
  if (choice == 4) replace("i4", dice.From({"u4", "i2", "u2", "u8", "V2"}));
  if (choice > 4) dice.Scramble(header);
  header += '\n';
  input.replace(kNpyPrefixBytes, end + 1 - kNpyPrefixBytes, header);
  input[kNpyPrefixBytes - 2] = static_cast<char>(header.size());
  input[kNpyPrefixBytes - 1] = static_cast<char>(header.size() >> 8);
}

}  // namespace

const Target kNpyTarget = {"npy", RunNpy, NpySeeds, MutateNpy};

}  // namespace fanfold::fuzz
