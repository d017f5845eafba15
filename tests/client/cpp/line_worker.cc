// A worker that a test drives through stdin and stdout. tests/harness/line_worker.py is its twin
// for the Python client, and describes the lines.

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
    const std::string dtype_name = entry.at("dtype");
    const DType dtype = *std::ranges::find(kAllDTypes, dtype_name, DTypeName);
    const std::vector<uint8_t> element = entry.at("element");
    const int64_t period = std::ssize(element) / ElementBytes(dtype);
    const Tensor tensor = Tensor::Empty(dtype, Shape{entry.at("size").get<int64_t>() * period});
    const auto bytes = tensor.bytes();
    std::memcpy(bytes.data(), element.data(), element.size());
    for (size_t filled = element.size(); filled < bytes.size(); filled *= 2)
      std::memcpy(&bytes[filled], bytes.data(), std::min(filled, bytes.size() - filled));
    tensors.emplace_back(name, tensor);
  }
  return tensors;
}

std::string ReadCompress(const Json& command) {
  const Json compress = command.value("compress", Json());
  return compress.is_null() ? "" : compress.get<std::string>();
}

Json WriteTensor(const Tensor& tensor, int64_t period) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(tensor.bytes().data());
  const int64_t width = std::min(period, tensor.size()) * ElementBytes(tensor.dtype());
  return {{"dtype", DTypeName(tensor.dtype())},
          {"element", std::vector<uint8_t>(bytes, bytes + width)},
          {"uniform", std::memcmp(bytes, bytes + width, tensor.bytes().size() - width) == 0}};
}

class LineWorker {
 public:
  Json Answer(const Json& command) {
    period_ = command.value("period", 1);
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
  Json WriteResult(const Result& result) const {
    Json tensors = Json::object();
    for (size_t i = 0; i < result.outputs.size(); ++i)
      tensors[result.names[i]] = WriteTensor(result.outputs[i], period_);
    return {{"tensors", tensors}, {"step", result.step}};
  }

  Json PerformWithoutJob(const std::string& call, const Json& command) {
    Json results = Json::object();
    if (call == "get") {
      const std::string name = command.at("name");
      results[name] = WriteTensor(client_->Get(name), period_);
    } else {
      for (const Tensors given = ReadTensors(command.at("tensors"));
           const auto& [name, tensor] : given.items) {
        if (call == "put") {
          client_->Put(name, tensor);
        } else {
          const std::string op = command.at("op");
          results[name] = WriteTensor(client_->Run(op, {tensor})[0], period_);
        }
      }
    }
    return {{"tensors", results}};
  }

  Json Perform(const Json& command) {
    const std::string call = command.at("call");
    if (call == "run" || call == "put" || call == "get") return PerformWithoutJob(call, command);
    if (call == "latest") return WriteResult(job_->Latest());
    if (call == "all_reduce") {
      ReduceOptions options{.op = command.value("op", "sum"),
                            .weight = command.value("weight", 1.0),
                            .compress = ReadCompress(command)};
      const Json feedback = command.value("feedback", Json(true));
      if (feedback.is_string()) options.feedback = feedback.get<std::string>();
      if (feedback == false) options.feedback.reset();
      if (command.contains("key")) options.key = command.at("key").get<uint64_t>();
      return WriteResult(job_->AllReduce(ReadTensors(command.at("tensors")), options));
    }
    if (call == "step") {
      const Json& sgd = command.at("sgd");
      return WriteResult(
          job_->Step(ReadTensors(command.at("tensors")), command.at("key"),
                     Sgd{sgd.at("lr"), sgd.value("momentum", 0.0), sgd.value("nesterov", false)},
                     {.weight = command.value("weight", 1.0),
                      .average = command.value("average", std::vector<std::string>()),
                      .compress = ReadCompress(command)}));
    }
    if (call == "init") {
      job_->Init(ReadTensors(command.at("tensors")));
    } else {
      job_.reset();
      client_.reset();
      if (call != "leave") {
        client_.emplace(command.at("target").get<std::string>(),
                        ClientOptions{.tls_ca = command.value("tls_ca", "")});
      }
      if (call == "join") Join(command);
    }
    return Json::object();
  }

  void Join(const Json& command) {
    const Json& given = command.at("options");
    JobOptions options{.world_size = given.at("world_size"),
                       .min_workers = given.value("min_workers", 0),
                       .straggler_wait = Seconds(given.value("straggler_wait", 0.0)),
                       .timeout = Seconds(given.at("timeout"))};
    if (given.contains("rank")) options.rank = given.at("rank").get<int>();
    options.on_warning = [this](const std::string& warning) { warnings_.push_back(warning); };
    job_ = client_->Join(command.at("job"), options);
  }

  int64_t period_ = 1;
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
