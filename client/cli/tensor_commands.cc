// The subcommands whose results are tensors.

#include <algorithm>
#include <iostream>

#include "client/cli/commands.h"
#include "client/cli/formats/json.h"
#include "client/cli/inputs.h"
#include "client/cli/outputs.h"
#include "client/cli/progress.h"
#include "client/cpp/calls/graph.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

// The upstream, if there is one, comes last.
std::vector<Operand> ReadOperands(const Command& command) {
  std::vector<std::string> texts = command.arguments;
  if (command.upstream) texts.push_back(*command.upstream);
  std::vector<Operand> operands;
  operands.reserve(texts.size());
  for (const std::string& text : texts) {
    operands.push_back(ReadOperand(text, command.connection.client.name_space));
  }
  TypeLargeTables(operands);
  return operands;
}

bool OneFileTakesAll(const Command& command) {
  return command.outputs.size() == 1 && TakesSeveral(command.outputs[0]);
}

void RequireFileForEach(const Command& command, size_t results) {
  if (!command.outputs.empty() && command.outputs.size() != results && !OneFileTakesAll(command)) {
    internal::FailInvalid("-o is given ", command.outputs.size(), " times, but the number of ",
                          "results is ", results, "; one .npz, .safetensors or .json takes all");
  }
}

void PrintResults(const std::vector<NamedTensor>& results, bool json) {
  if (json) {
    for (const Bytes& piece : WriteJson(results)) std::cout << piece.view;
    return;
  }
  for (const auto& [name, result] : results) {
    if (result) {
      std::cout << result << '\n';
    } else {
      std::cout << "no gradient\n";
    }
  }
}

// Pairs the -o paths with the results. The user may give a path for every result, or only for those
// that exist, since an operand may have no gradient.
std::vector<OutputFile> FileForEach(const Command& command, std::vector<NamedTensor> results) {
  if (results.size() != command.outputs.size()) {
    std::erase_if(results, [](const NamedTensor& result) { return !result.tensor; });
  }
  RequireFileForEach(command, results.size());
  std::vector<OutputFile> files;
  for (size_t i = 0; i < results.size(); ++i) {
    const std::string& path = command.outputs[i];
    if (results[i].tensor) {
      files.push_back({path, {results[i]}});
    } else {
      std::cerr << "fanfold: operand " << i + 1 << " has no gradient, so " << base::Quote(path)
                << " is not written\n";
    }
  }
  return files;
}

int Emit(const Command& command, std::vector<NamedTensor> results) {
  if (command.outputs.empty()) {
    PrintResults(results, command.json);
  } else if (OneFileTakesAll(command)) {
    SaveAll({{command.outputs[0], std::move(results)}});
  } else {
    SaveAll(FileForEach(command, std::move(results)));
  }
  return 0;
}

// Names the tensors STEM0, STEM1, ..., or a single one STEM.
std::vector<NamedTensor> Numbered(const char* stem, const std::vector<Tensor>& tensors) {
  std::vector<NamedTensor> named;
  named.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    named.push_back({tensors.size() == 1 ? stem : base::Cat(stem, named.size()), tensor});
  }
  return named;
}

}  // namespace

int Run(const Command& command) {
  RequireFileForEach(command, internal::ResultCount(command.subject, command.attributes));
  CheckWritable(command.outputs);
  const std::vector<Operand> operands = ReadOperands(command);
  Client client = command.connection.Connect();
  const Result result = WithProgress(operands, command.call, [&](const CallOptions& options) {
    return client.Run(command.subject, operands, command.attributes, options);
  });
  return Emit(command, Numbered("y", result.outputs));
}

int Grad(const Command& command) {
  CheckWritable(command.outputs);
  std::vector<Operand> operands = ReadOperands(command);
  Client client = command.connection.Connect();
  const Result result = WithProgress(operands, command.call, [&](const CallOptions& options) {
    std::optional<Operand> upstream;
    if (command.upstream) {
      upstream = std::move(operands.back());
      operands.pop_back();
    }
    return client.Grad(command.subject, std::move(operands), std::move(upstream),
                       command.attributes, options);
  });
  if (std::ranges::none_of(result.outputs, &Tensor::operator bool)) {
    internal::FailInvalid(
        "no operand has a gradient: only floats do, so write a literal as 2.0 rather than 2");
  }
  return Emit(command, Numbered("dx", result.outputs));
}

int Get(const Command& command) {
  RequireFileForEach(command, 1);
  CheckWritable(command.outputs);
  Tensor tensor = command.connection.Connect().Get(command.subject, command.call);
  return Emit(command, {{command.subject, std::move(tensor)}});
}

}  // namespace fanfold::cli
