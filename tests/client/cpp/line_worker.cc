// An elastic worker that a test drives through stdin and stdout. tests/harness/line_worker.py is
// its twin for the Python client, and describes the lines.

#include <algorithm>
#include <cstring>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>

#include "fanfold/client.h"

namespace fanfold::test {
namespace {

using Json = nlohmann::json;

std::chrono::nanoseconds Seconds(double seconds) {
  return std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9));
}

Tensors ReadTensors(const Json& given) {
  std::vector<Tensors::Named> tensors;
  for (const auto& [name, entry] : given.items()) {
    const std::string dtype = entry.at("dtype");
    const std::vector<uint8_t> element = entry.at("element");
    const Tensor tensor = Tensor::Empty(*std::ranges::find(kAllDTypes, dtype, DTypeName),
                                        Shape{entry.at("size").get<int64_t>()});
    const auto bytes = tensor.bytes();
    std::memcpy(bytes.data(), element.data(), element.size());
    for (size_t filled = element.size(); filled < bytes.size(); filled *= 2)
      std::memcpy(&bytes[filled], bytes.data(), std::min(filled, bytes.size() - filled));
    tensors.emplace_back(name, tensor);
  }
  return tensors;
}

Json WriteResult(const Result& result) {
  Json tensors = Json::object();
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    const Tensor& tensor = result.outputs[i];
    const auto* bytes = reinterpret_cast<const uint8_t*>(tensor.bytes().data());
    const int64_t width = ElementBytes(tensor.dtype());
    tensors[result.names[i]] = {
        {"dtype", DTypeName(tensor.dtype())},
        {"element", std::vector<uint8_t>(bytes, bytes + width)},
        {"uniform", std::memcmp(bytes, bytes + width, tensor.bytes().size() - width) == 0}};
  }
  return {{"tensors", tensors}, {"step", result.step}};
}

class LineWorker {
 public:
  Json Answer(const Json& command) {
    Json reply;
    try {
      reply = Perform(command);
    } catch (const Error& error) {
      reply = {{"code", CodeName(error.code())}, {"message", error.what()}};
    }
    if (job_) reply.update({{"rank", job_->rank()}, {"contributors", job_->contributors()}});
    reply["warnings"] = std::exchange(warnings_, {});
    return reply;
  }

 private:
  Json Perform(const Json& command) {
    const std::string call = command.at("call");
    if (call == "latest") return WriteResult(job_->Latest());
    if (call == "all_reduce") {
      return WriteResult(job_->AllReduce(ReadTensors(command.at("tensors")),
                                         {.key = command.at("key").get<uint64_t>()}));
    }
    if (call == "step") {
      const Json& sgd = command.at("sgd");
      return WriteResult(
          job_->Step(ReadTensors(command.at("tensors")), command.at("key"),
                     Sgd{sgd.at("lr"), sgd.value("momentum", 0.0), sgd.value("nesterov", false)},
                     {.weight = command.value("weight", 1.0),
                      .average = command.value("average", std::vector<std::string>())}));
    }
    if (call == "init") {
      job_->Init(ReadTensors(command.at("tensors")));
    } else {
      job_.reset();
      client_.reset();
      if (call == "join") Join(command);
    }
    return Json::object();
  }

  void Join(const Json& command) {
    const Json& given = command.at("options");
    JobOptions options{.world_size = given.at("world_size"),
                       .min_workers = given.at("min_workers"),
                       .straggler_wait = Seconds(given.value("straggler_wait", 0.0)),
                       .timeout = Seconds(given.at("timeout"))};
    if (given.contains("rank")) options.rank = given.at("rank").get<int>();
    options.on_warning = [this](const std::string& warning) { warnings_.push_back(warning); };
    client_.emplace(command.at("target").get<std::string>());
    job_ = client_->Join(command.at("job"), options);
  }

  std::vector<std::string> warnings_;
  std::optional<Client> client_;
  std::optional<Job> job_;
};

}  // namespace
}  // namespace fanfold::test

int main() {
  fanfold::test::LineWorker worker;
  for (std::string line; std::getline(std::cin, line);)
    std::cout << worker.Answer(nlohmann::json::parse(line)) << std::endl;
}
