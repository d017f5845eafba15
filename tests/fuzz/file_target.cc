// The tool's readers of .npz, .safetensors, JSON and tables throw Error, or give whole tensors.

#include "client/cli/formats/formats.h"
#include "client/cli/values/convert.h"
#include "fanfold/error.h"
#include "tests/fuzz/target.h"

namespace fanfold::fuzz {
namespace {

void CheckItem(const Operand& operand) {
  if (const auto* plain = operand.get_if<Plain>()) {
    const auto count = std::visit([](const auto& values) { return values.size(); }, plain->values);
    Require(cli::Convert(*plain, DType::kFloat64).size() == count, "a shape fits its values");
  } else {
    const Tensor& tensor = *operand.get_if<Tensor>();
    Require(tensor.ToDoubles().size() == tensor.size(), "every element can be read");
  }
}

bool RunFile(std::string_view input) {
  try {
    for (const cli::FileEntry& item : cli::Decode({input}, "").entries) CheckItem(item.read());
  } catch (const Error& error) {
    Require(error.code() == Code::kInvalidArgument, "a bad file is INVALID_ARGUMENT", error.what());
    return false;
  }
  return true;
}

std::vector<std::string> FileSeeds() {
  std::vector<std::string> seeds = {"sep=;\r\n\"a\";b\r\n1.234,5;-2\r\n;\r\n0,25;4e3\r\n",
                                    "# x\n,a,b\n0,\"1,234.5\",nan\n1,2,inf\n", "[[1, 2], [3, 4]]"};
  using cli::Format;
  for (const Format format :
       {Format::kNpz, Format::kSafetensors, Format::kJson, Format::kCsv, Format::kTsv}) {
    for (const DType dtype : kAllDTypes) {
      const Tensor tensor = cli::Convert(Plain{{2, 2}, std::vector<int64_t>{1, 0, 0, 1}}, dtype);
      std::vector<std::string> notes;
      std::string& seed = seeds.emplace_back();
      for (const cli::Bytes& piece : cli::Encode(format, {{"a", tensor}, {"b", tensor}}, notes))
        seed += piece.view;
    }
  }
  return seeds;
}

void MutateFile(std::string& input, std::string_view /*other*/, Dice& dice) {
  dice.Scramble(input);
}

}  // namespace

const Target kFileTarget = {"file", RunFile, FileSeeds, MutateFile};

}  // namespace fanfold::fuzz
