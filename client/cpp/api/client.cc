#include "fanfold/client.h"

#include <algorithm>
#include <functional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/shape.h"
#include "client/cpp/api/program_state.h"
#include "client/cpp/api/targets.h"
#include "client/cpp/calls/dispatcher.h"
#include "client/cpp/calls/utf8.h"
#include "client/cpp/fail.h"

namespace fanfold {
namespace {

using internal::Graph;
using internal::Request;

// A graph of one node, whose operands x0, x1, ... become the request's inputs.
std::shared_ptr<Graph> OpGraph(std::string op, std::vector<Operand> operands, Attributes attributes,
                               Request& request) {
  auto graph = std::make_shared<Graph>();
  Graph::Node& node = graph->nodes.emplace_back();
  node.inputs.reserve(operands.size());
  request.inputs.reserve(operands.size() + 1);
  for (size_t i = 0; i < operands.size(); ++i) {
    node.inputs.push_back(base::Cat("x", i));
    request.inputs.emplace_back(node.inputs.back(), std::move(operands[i]));
  }
  const size_t results = internal::ResultCount(op, attributes);
  for (size_t i = 0; i < results; ++i) node.outputs.push_back(i == 0 ? "y" : base::Cat("y", i));
  node.op = std::move(op);
  node.attributes = std::move(attributes);
  request.graph = graph;
  return graph;
}

Request OpRequest(std::string op, std::vector<Operand> operands, Attributes attributes,
                  CallOptions options) {
  Request request{.options = std::move(options)};
  const auto graph = OpGraph(std::move(op), std::move(operands), std::move(attributes), request);
  graph->outputs = graph->nodes[0].outputs;
  return request;
}

Request GradRequest(std::string op, std::vector<Operand> operands, std::optional<Operand> upstream,
                    Attributes attributes, CallOptions options) {
  Request request{.options = std::move(options)};
  const auto graph = OpGraph(std::move(op), std::move(operands), std::move(attributes), request);
  Graph::Node grad{.op = "grad", .inputs = {"y", upstream ? "upstream" : ""}};
  for (const std::string& x : graph->nodes[0].inputs) {
    grad.inputs.push_back(x);
    grad.outputs.push_back("d" + x);
  }
  if (upstream) request.inputs.emplace_back("upstream", *std::move(upstream));
  graph->outputs = grad.outputs;
  graph->nodes.push_back(std::move(grad));
  return request;
}

Request ProgramRequest(Request::Verb verb, const Program& program, Inputs inputs,
                       CallOptions options) {
  Request request{.verb = verb,
                  .graph = internal::ProgramState::Snapshot(program),
                  .options = std::move(options)};
  const std::vector<std::string>& declared = request.graph->inputs;
  for (const auto& [name, operand] : inputs) {
    if (!std::ranges::binary_search(declared, name)) {
      internal::FailInvalid("the program has no input ", base::Quote(name));
    }
  }
  request.inputs = request.graph->constants;
  for (const std::string& name : declared) {
    const auto given = inputs.find(name);
    if (given == inputs.end())
      internal::FailInvalid("the input ", base::Quote(name), " is missing");
    request.inputs.emplace_back(name, std::move(given->second));
  }
  return request;
}

Request PutRequest(Request::Verb verb, std::string name, Operand value, CallOptions options) {
  Request request{.verb = verb, .options = std::move(options)};
  request.inputs.emplace_back(std::move(name), std::move(value));
  return request;
}

Request ZerosRequest(Request::Verb verb, std::string name, DType dtype, Shape shape,
                     CallOptions options) {
  return {.verb = verb,
          .name = std::move(name),
          .zeros = std::pair(dtype, std::move(shape)),
          .options = std::move(options)};
}

// Calls `put` on each tensor, once all of them have passed the checks that need no server.
template <typename Put>
auto PutEach(const Tensors& tensors, const CallOptions& options, Put put) {
  if (!options.if_version.empty() || !options.out.empty()) {
    internal::FailInvalid("PutAll takes neither if_version nor out");
  }
  std::set<std::string_view> names;
  for (const auto& [name, tensor] : tensors.items) {
    if (name.empty()) internal::FailInvalid("every tensor needs a name");
    internal::RequireUtf8(name, "a tensor's name");
    if (!tensor) internal::FailInvalid("there is no tensor for ", base::Quote(name));
    if (!names.insert(name).second) internal::FailInvalid(base::Quote(name), " is given twice");
  }
  const internal::Clock::time_point deadline = internal::DeadlineAfter(options.timeout);
  std::vector<std::invoke_result_t<Put, std::string, Tensor, CallOptions>> results;
  for (const auto& [name, tensor] : tensors.items) {
    CallOptions remaining{.on_upload = options.on_upload};
    if (deadline != internal::kNever) remaining.timeout = deadline - internal::Clock::now();
    try {
      results.push_back(put(name, tensor, std::move(remaining)));
    } catch (const Error& error) {
      internal::Fail(error.code(), "cannot put ", base::Quote(name), ", after ", results.size(),
                     " of ", tensors.items.size(), " tensors: ", error.what());
    }
  }
  return results;
}

}  // namespace

std::vector<std::string> internal::SplitTargets(const std::string& targets) {
  std::vector<std::string> list = absl::StrSplit(targets, ',', absl::SkipWhitespace());
  if (list.empty()) FailInvalid("there is no target to connect to");
  for (std::string& target : list) absl::StripAsciiWhitespace(&target);
  return list;
}

Client::Client(const std::string& targets, ClientOptions options)
    : Client(internal::SplitTargets(targets), std::move(options)) {}

Client::Client(const std::vector<std::string>& targets, ClientOptions options)
    : dispatcher_(std::make_shared<internal::Dispatcher>(targets, std::move(options))) {}

Client internal::ClientWithoutInfo::Connect(const std::string& targets, ClientOptions options) {
  Client client;
  client.dispatcher_ =
      std::make_shared<Dispatcher>(SplitTargets(targets), std::move(options), /*fetch_info=*/false);
  return client;
}

Client& Client::operator=(Client&& other) noexcept {
  Client replaced(std::move(other));
  std::swap(dispatcher_, replaced.dispatcher_);
  return *this;
}

Client::~Client() {
  if (dispatcher_) dispatcher_->Close();
}

Result Client::Run(std::string op, std::vector<Operand> operands, Attributes attributes,
                   CallOptions options) {
  Request request =
      OpRequest(std::move(op), std::move(operands), std::move(attributes), std::move(options));
  return std::move(dispatcher_->Perform(std::move(request))->result);
}

Result Client::Run(const Program& program, Inputs inputs, CallOptions options) {
  Request request =
      ProgramRequest(Request::Verb::kRun, program, std::move(inputs), std::move(options));
  return std::move(dispatcher_->Perform(std::move(request))->result);
}

Result Client::Grad(std::string op, std::vector<Operand> operands, std::optional<Operand> upstream,
                    Attributes attributes, CallOptions options) {
  Request request = GradRequest(std::move(op), std::move(operands), std::move(upstream),
                                std::move(attributes), std::move(options));
  return std::move(dispatcher_->Perform(std::move(request))->result);
}

Future Client::Submit(std::string op, std::vector<Operand> operands, Attributes attributes,
                      CallOptions options) {
  return dispatcher_->Submit(
      OpRequest(std::move(op), std::move(operands), std::move(attributes), std::move(options)));
}

Future Client::Submit(const Program& program, Inputs inputs, CallOptions options) {
  return dispatcher_->Submit(
      ProgramRequest(Request::Verb::kRun, program, std::move(inputs), std::move(options)));
}

Future Client::SubmitGrad(std::string op, std::vector<Operand> operands,
                          std::optional<Operand> upstream, Attributes attributes,
                          CallOptions options) {
  return dispatcher_->Submit(GradRequest(std::move(op), std::move(operands), std::move(upstream),
                                         std::move(attributes), std::move(options)));
}

Explanation Client::Explain(const Program& program, Inputs inputs, CallOptions options) {
  Request request =
      ProgramRequest(Request::Verb::kExplain, program, std::move(inputs), std::move(options));
  return std::move(*dispatcher_->Perform(std::move(request))->explanation);
}

Tensor Client::SharedEmpty(DType dtype, Shape shape) {
  const int64_t size = internal::OrThrow(base::CheckedByteCount(dtype, shape));
  const auto region = dispatcher_->AllocateShared(std::max<int64_t>(size, 1));
  return Tensor::Wrap(dtype, std::move(shape), region->bytes().data(), region);
}

Resident Client::Put(std::string name, Operand value, CallOptions options) {
  const auto call = dispatcher_->Perform(
      PutRequest(Request::Verb::kPut, std::move(name), std::move(value), std::move(options)));
  return std::move(call->result.updated[0]);
}

std::pair<Resident, bool> Client::PutIfAbsent(std::string name, Operand value,
                                              CallOptions options) {
  const auto call = dispatcher_->Perform(PutRequest(Request::Verb::kPutIfAbsent, std::move(name),
                                                    std::move(value), std::move(options)));
  return {std::move(call->result.updated[0]), call->stored};
}

Resident Client::PutZeros(std::string name, DType dtype, Shape shape, CallOptions options) {
  const auto call = dispatcher_->Perform(ZerosRequest(Request::Verb::kPut, std::move(name), dtype,
                                                      std::move(shape), std::move(options)));
  return std::move(call->result.updated[0]);
}

std::pair<Resident, bool> Client::PutZerosIfAbsent(std::string name, DType dtype, Shape shape,
                                                   CallOptions options) {
  const auto call = dispatcher_->Perform(ZerosRequest(Request::Verb::kPutIfAbsent, std::move(name),
                                                      dtype, std::move(shape), std::move(options)));
  return {std::move(call->result.updated[0]), call->stored};
}

std::vector<Resident> Client::PutAll(const Tensors& tensors, const CallOptions& options) {
  return PutEach(tensors, options, std::bind_front(&Client::Put, this));
}

std::vector<std::pair<Resident, bool>> Client::PutAllIfAbsent(const Tensors& tensors,
                                                              const CallOptions& options) {
  return PutEach(tensors, options, std::bind_front(&Client::PutIfAbsent, this));
}

Tensor Client::Get(std::string name, CallOptions options) {
  return GetWithVersion(std::move(name), std::move(options)).first;
}

std::pair<Tensor, uint64_t> Client::GetWithVersion(std::string name, CallOptions options) {
  const auto call = dispatcher_->Perform(
      {.verb = Request::Verb::kGet, .name = std::move(name), .options = std::move(options)});
  return {std::move(call->result.outputs[0]), call->version};
}

void Client::Delete(std::string name, CallOptions options) {
  dispatcher_->Perform(
      {.verb = Request::Verb::kDelete, .name = std::move(name), .options = std::move(options)});
}

}  // namespace fanfold
