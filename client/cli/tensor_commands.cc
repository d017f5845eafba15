// The subcommands whose results are tensors.

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "base/shape.h"
#include "client/cli/commands.h"
#include "client/cli/files.h"
#include "client/cli/literal.h"
#include "client/cli/print.h"
#include "client/cpp/fail.h"
#include "client/cpp/graph.h"

namespace fanfold::cli {
namespace {

std::vector<Operand> ReadOperands(const Command& command) {
  std::vector<Operand> operands;
  operands.reserve(command.arguments.size());
  for (const std::string& text : command.arguments) operands.push_back(ReadOperand(text));
  return operands;
}

void RequireFileForEach(const Command& command, size_t results) {
  if (!command.outputs.empty() && command.outputs.size() != results) {
    internal::FailInvalid("-o is given ", command.outputs.size(), " times, but the number of ",
                          "results is ", results);
  }
}

void PrintResults(const std::vector<Tensor>& results, bool json) {
  if (json) std::cout << R"({"outputs":[)";
  for (const Tensor& result : results) {
    if (json) {
      std::cout << (&result == results.data() ? "" : ",") << TensorToJson(result);
    } else if (result) {
      std::cout << DTypeName(result.dtype()) << ' ' << base::FormatShape(result.shape()) << '\n'
                << FormatTensor(result) << '\n';
    } else {
      std::cout << "no gradient\n";
    }
  }
  if (json) std::cout << "]}\n";
}

Tensor ForNpy(const Tensor& tensor, const std::string& path) {
  if (tensor.dtype() != DType::kBFloat16) return tensor;
  std::cerr << "fanfold: .npy has no bfloat16, so " << base::Quote(path)
            << " holds the same values as float32\n";
  const std::vector<double> values = tensor.ToDoubles();
  return {tensor.shape(), std::vector<float>(values.begin(), values.end())};
}

// There is a file for each result, or for each that exists.
int Emit(const Command& command, std::vector<Tensor> results) {
  if (command.outputs.empty()) {
    PrintResults(results, command.json);
    return 0;
  }
  if (results.size() != command.outputs.size()) {
    std::erase_if(results, [](const Tensor& result) { return !result; });
  }
  RequireFileForEach(command, results.size());
  std::vector<OutputFile> files;
  for (size_t i = 0; i < results.size(); ++i) {
    const std::string& path = command.outputs[i];
    if (results[i]) {
      files.push_back({path, ForNpy(results[i], path)});
    } else {
      std::cerr << "fanfold: operand " << i + 1 << " has no gradient, so " << base::Quote(path)
                << " is not written\n";
    }
  }
  SaveAll(files);
  return 0;
}

}  // namespace

Operand ReadOperand(const std::string& text) {
  if (text.starts_with('@')) return Resident{text.substr(1)};
  // A name such as "1 (copy).npy" starts as a literal does.
  if (text.ends_with(".npy") || !LooksLikeLiteral(text)) return LoadNpy(text);
  if (std::error_code error; std::filesystem::is_regular_file(text, error)) {
    internal::FailInvalid(base::Quote(text), " is both a literal and a file here; write ./", text,
                          " for the file, or put a space before the literal");
  }
  return ParseLiteral(text);
}

int Run(const Command& command) {
  RequireFileForEach(command, internal::ResultCount(command.subject));
  CheckWritable(command.outputs);
  std::vector<Operand> operands = ReadOperands(command);
  Result result = command.connection.Connect().Run(command.subject, std::move(operands),
                                                   command.attributes, command.call);
  return Emit(command, std::move(result.outputs));
}

int Grad(const Command& command) {
  CheckWritable(command.outputs);
  std::vector<Operand> operands = ReadOperands(command);
  std::optional<Operand> upstream;
  if (command.upstream) upstream = ReadOperand(*command.upstream);
  Result result = command.connection.Connect().Grad(
      command.subject, std::move(operands), std::move(upstream), command.attributes, command.call);
  if (std::ranges::none_of(result.outputs, &Tensor::operator bool)) {
    internal::FailInvalid(
        "no operand has a gradient: only floats do, so write a literal as 2.0 rather than 2");
  }
  return Emit(command, std::move(result.outputs));
}

int Get(const Command& command) {
  RequireFileForEach(command, 1);
  CheckWritable(command.outputs);
  Tensor tensor = command.connection.Connect().Get(command.subject, command.call);
  return Emit(command, {std::move(tensor)});
}

}  // namespace fanfold::cli
