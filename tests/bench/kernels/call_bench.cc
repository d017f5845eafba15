// Times a data folder's workload as a whole call from the C++ client, through shared buffers.
//
//   fanfold-call-bench unix:PATH FOLDER SECONDS
//
// It prints the median seconds of a call. The folder's files are those of fanfold-kernel-bench.

#include <algorithm>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/shape.h"
#include "fanfold/client.h"

namespace fanfold {
namespace {

using nlohmann::json;
using Clock = std::chrono::steady_clock;

Attribute AttributeOf(const std::string& name, const json& value) {
  if (value.is_array()) return {name, value.get<Shape>()};
  if (value.is_string()) return {name, value.get<std::string>()};
  if (value.is_boolean()) return {name, value.get<bool>()};
  return {name, value.get<double>()};
}

Program ProgramOf(const json& workload) {
  Program program;
  std::map<std::string, Value> values;
  for (const json& input : workload["inputs"])
    values.emplace(input["name"], program.Input(input["name"]));
  for (const json& node : workload["nodes"]) {
    const auto names = node["inputs"].get<std::vector<std::string>>();
    std::vector<Value> results;
    if (node["op"] == "grad") {
      std::vector<Value> xs;
      for (size_t i = 2; i < names.size(); ++i) xs.push_back(values.at(names[i]));
      results = program.Grad(values.at(names[0]), xs, values.at(names[1]));
    } else {
      std::vector<Argument> operands;
      operands.reserve(names.size());
      for (const std::string& name : names) {
        operands.push_back(values.contains(name)
                               ? Argument(values.at(name))
                               : Argument(workload["constants"][name].get<double>()));
      }
      Attributes attributes;
      for (const auto& [name, value] : node["attributes"].items())
        attributes.push_back(AttributeOf(name, value));
      results = program.MultiOp(node["op"], operands, attributes);
    }
    for (size_t i = 0; i < results.size(); ++i) values.emplace(node["outputs"][i], results[i]);
  }
  for (const std::string name : workload["outputs"]) program.Output(name, values.at(name));
  return program;
}

double MedianSeconds(Client& client, const std::string& folder,
                     std::chrono::duration<double> duration) {
  const json workload = json::parse(std::ifstream(folder + "/workloads.json")).at(0);
  const std::string prefix = folder + "/" + workload["name"].get<std::string>() + ".";
  const Program program = ProgramOf(workload);
  Inputs inputs;
  for (const json& spec : workload["inputs"]) {
    const std::string name = spec["name"];
    const Tensor tensor = client.SharedEmpty(
        base::ParseDType(spec["dtype"].get<std::string>()).value(), spec["shape"]);
    if (!std::ifstream(prefix + name + ".bin", std::ios::binary)
             .read(reinterpret_cast<char*>(tensor.bytes().data()), std::ssize(tensor.bytes())))
      throw std::runtime_error("cannot read the input " + name);
    inputs.emplace(name, tensor);
  }
  CallOptions options;
  for (const Tensor& first : client.Run(program, inputs).outputs)
    options.out.push_back(client.SharedEmpty(first.dtype(), first.shape()));

  std::vector<double> seconds;
  for (const auto span : {duration / 5, duration}) {  // The first is the warm-up.
    seconds.clear();
    for (const auto end = Clock::now() + span; seconds.size() < 3 || Clock::now() < end;) {
      const auto start = Clock::now();
      client.Run(program, inputs, options);
      seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
  }
  for (size_t i = 0; i < options.out.size(); ++i) {
    const auto bytes = options.out[i].bytes();
    std::ofstream(prefix + workload["outputs"][i].get<std::string>() + ".out", std::ios::binary)
        .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

}  // namespace
}  // namespace fanfold

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: fanfold-call-bench unix:PATH FOLDER SECONDS");
  fanfold::Client client(argv[1]);
  std::cout << fanfold::MedianSeconds(client, argv[2],
                                      std::chrono::duration<double>(std::stod(argv[3])))
            << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "fanfold-call-bench: " << error.what() << '\n';
  return 1;
}
