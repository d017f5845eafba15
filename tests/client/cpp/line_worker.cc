// A worker that a test drives through stdin and stdout. tests/harness/line_worker.py is its twin
// for the Python client, and describes the lines.

#include <algorithm>
#include <cstring>
#include <fstream>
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

DType ReadDType(const Json& entry) {
  return *std::ranges::find(kAllDTypes, entry.at("dtype").get<std::string>(), DTypeName);
}

Tensor ReadFile(const Json& entry) {
  Tensor tensor = Tensor::Empty(ReadDType(entry), entry.at("shape"));
  std::ifstream(entry.value("path", ""), std::ios::binary)
      .read(reinterpret_cast<char*>(tensor.bytes().data()), std::ssize(tensor.bytes()));
  return tensor;
}

Json WriteFiles(const Result& result, const std::string& folder) {
  Json files = Json::array();
  for (const Tensor& tensor : result.outputs) {
    const std::string path = folder + "/result " + std::to_string(files.size());
    std::ofstream(path, std::ios::binary)
        .write(reinterpret_cast<const char*>(tensor.bytes().data()), std::ssize(tensor.bytes()));
    files.push_back({{"name", result.names[files.size()]},
                     {"dtype", DTypeName(tensor.dtype())},
                     {"shape", tensor.shape()},
                     {"path", path}});
  }
  return {{"files", files}};
}

Result PerformCollective(Job& job, const Json& command) {
  const std::string verb = command.at("verb");
  const Json& options = command.at("options");
  std::vector<Tensors::Named> tensors;
  for (const Json& entry : command.at("files"))
    tensors.emplace_back(entry.at("name"), ReadFile(entry));
  std::vector<Tensor> out;
  for (const Json& entry : options.value("out", Json::array())) out.push_back(ReadFile(entry));
  const RoundTimeout timeout =
      options.contains("timeout") ? RoundTimeout(Seconds(options.at("timeout"))) : std::nullopt;
  const int root = options.value("root", 0);
  const uint64_t tag = options.value("tag", 0);
  const bool uneven = !options.value("stack", true);
  const ReduceOptions reduce{.op = options.value("op", "sum"), .out = out, .timeout = timeout};
  const SplitOptions split{options.value("sizes", Shape()), options.value("out_sizes", Shape()),
                           out, timeout};
  if (verb == "all_reduce") return job.AllReduce(tensors, reduce);
  if (verb == "reduce") return job.Reduce(tensors, root, reduce);
  if (verb == "reduce_scatter") return job.ReduceScatter(tensors, reduce, split.sizes);
  if (verb == "broadcast") return job.Broadcast(tensors, root, out, timeout);
  if (verb == "all_gather")
    return uneven ? job.UnevenAllGather(tensors, out, timeout)
                  : job.AllGather(tensors, out, timeout);
  if (verb == "gather") return job.Gather(tensors, root, {uneven, out, timeout});
  if (verb == "scatter") return job.Scatter(tensors, root, split);
  if (verb == "all_to_all") return job.AllToAll(tensors, split);
  if (verb == "recv") return job.Recv(options.at("source"), tag, out, timeout);
  job.Send(tensors, options.at("to"), tag, timeout);
  return {};
}

Tensors ReadTensors(const Json& given) {
  std::vector<Tensors::Named> tensors;
  for (const auto& [name, entry] : given.items()) {
    const DType dtype = ReadDType(entry);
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
  std::vector<Tensor> ReadOut(const Json& command) {
    out_.clear();
    for (const Tensors given = ReadTensors(command.value("out", Json::object()));
         const auto& [name, tensor] : given.items)
      out_.push_back(tensor);
    return out_;
  }

  Json WriteResult(const Result& result, const Json& command) const {
    const std::vector<Tensor>& written = command.contains("out") ? out_ : result.outputs;
    Json tensors = Json::object();
    for (size_t i = 0; i < result.outputs.size(); ++i)
      tensors[result.names[i]] = WriteTensor(written[i], period_);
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
    if (call == "collective")
      return WriteFiles(PerformCollective(*job_, command), command.at("folder"));
    const std::string fragment = command.value("fragment", "");
    if (call == "latest")
      return WriteResult(job_->Latest({.fragment = fragment, .out = ReadOut(command)}), command);
    if (call == "all_reduce") {
      ReduceOptions options{.op = command.value("op", "sum"),
                            .weight = command.value("weight", 1.0),
                            .compress = ReadCompress(command)};
      const Json feedback = command.value("feedback", Json(true));
      if (feedback.is_string()) options.feedback = feedback.get<std::string>();
      if (feedback == false) options.feedback.reset();
      if (command.contains("key")) options.key = command.at("key").get<uint64_t>();
      return WriteResult(job_->AllReduce(ReadTensors(command.at("tensors")), options), command);
    }
    if (call == "step") {
      const Json& sgd = command.at("sgd");
      return WriteResult(
          job_->Step(ReadTensors(command.at("tensors")), command.at("key"),
                     Sgd{sgd.at("lr"), sgd.value("momentum", 0.0), sgd.value("nesterov", false)},
                     {.weight = command.value("weight", 1.0),
                      .average = command.value("average", std::vector<std::string>()),
                      .compress = ReadCompress(command),
                      .fragment = fragment,
                      .out = ReadOut(command),
                      .clip_norm = command.contains("clip_norm")
                                       ? std::optional<double>(command.at("clip_norm"))
                                       : std::nullopt,
                      .merge = command.value("merge", "mean")}),
          command);
    }
    if (call == "init") {
      job_->Init(ReadTensors(command.at("tensors")), {.fragment = fragment});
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
                       .timeout = Seconds(given.at("timeout")),
                       .durable = given.value("durable", false)};
    if (given.contains("rank")) options.rank = given.at("rank").get<int>();
    options.on_warning = [this](const std::string& warning) { warnings_.push_back(warning); };
    job_ = client_->Join(command.at("job"), options);
  }

  int64_t period_ = 1;
  std::vector<Tensor> out_;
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
