#include "fanfold/job.h"

#include "client/cpp/calls/codec.h"
#include "client/cpp/rounds/job_member.h"
#include "fanfold/client.h"

namespace fanfold {
namespace {

using internal::RoundRequest;
using v1::Contribution;

RoundRequest RoundOf(Contribution::Kind kind, RoundTimeout timeout,
                     Tensors tensors = std::vector<Tensors::Named>(), std::vector<Tensor> out = {},
                     int root = 0) {
  RoundRequest request{
      .tensors = std::move(tensors.items), .out = std::move(out), .timeout = timeout};
  request.header.set_kind(kind);
  request.header.set_root(root);
  return request;
}

RoundRequest ReduceRound(Contribution::Kind kind, Tensors tensors, ReduceOptions options,
                         int root = 0) {
  RoundRequest request =
      RoundOf(kind, options.timeout, std::move(tensors), std::move(options.out), root);
  request.header.set_op(std::move(options.op));
  request.header.set_weight(options.weight);
  request.header.set_key(options.key.value_or(0));
  request.has_key = options.key.has_value();
  request.compress = std::move(options.compress);
  request.feedback = std::move(options.feedback);
  return request;
}

RoundRequest ReduceScatterRound(Tensors tensors, ReduceOptions options,
                                std::vector<int64_t> sizes) {
  RoundRequest request =
      ReduceRound(Contribution::KIND_REDUCE_SCATTER, std::move(tensors), std::move(options));
  request.sizes = std::move(sizes);
  return request;
}

RoundRequest GatherRound(Contribution::Kind kind, Tensors tensors, GatherOptions options,
                         int root = 0) {
  RoundRequest request =
      RoundOf(kind, options.timeout, std::move(tensors), std::move(options.out), root);
  request.uneven = options.uneven;
  return request;
}

RoundRequest SplitRound(Contribution::Kind kind, Tensors tensors, SplitOptions options,
                        int root = 0) {
  RoundRequest request =
      RoundOf(kind, options.timeout, std::move(tensors), std::move(options.out), root);
  request.sizes = std::move(options.sizes);
  request.out_sizes = std::move(options.out_sizes);
  return request;
}

RoundRequest SendRound(Tensors tensors, int to, uint64_t tag, RoundTimeout timeout) {
  RoundRequest request = RoundOf(Contribution::KIND_SEND, timeout, std::move(tensors));
  request.header.set_peer(to);
  request.header.set_key(tag);
  return request;
}

RoundRequest RecvRound(int source, uint64_t tag, std::vector<Tensor> out, RoundTimeout timeout) {
  RoundRequest request = RoundOf(Contribution::KIND_RECV, timeout);
  request.out = std::move(out);
  if (source != kAnyRank) request.header.set_peer(source);
  request.header.set_key(tag);
  return request;
}

std::pair<const char*, Attributes> OpOf(const Sgd& sgd) {
  return {"apply_sgd", {{"lr", sgd.lr}, {"momentum", sgd.momentum}, {"nesterov", sgd.nesterov}}};
}

std::pair<const char*, Attributes> OpOf(const Adam& adam) {
  return {"apply_adam",
          {{"lr", adam.lr},
           {"beta1", adam.beta1},
           {"beta2", adam.beta2},
           {"epsilon", adam.epsilon},
           {"weight_decay", adam.weight_decay},
           {"convention", adam.convention}}};
}

RoundRequest StepRound(Tensors deltas, uint64_t key, const Optimizer& update,
                       const StepOptions& options) {
  RoundRequest request = RoundOf(Contribution::KIND_STEP, options.timeout, std::move(deltas));
  request.header.set_op("mean");
  request.header.set_key(key);
  request.header.set_weight(options.weight);
  request.compress = options.compress;
  request.feedback.emplace();
  for (const std::string& name : options.average) request.header.add_average(name);
  const auto [op, settings] = std::visit([](const auto& chosen) { return OpOf(chosen); }, update);
  request.header.set_optimizer(op);
  for (const Attribute& setting : settings) {
    internal::WriteAttribute(setting, *request.header.add_optimizer_settings());
  }
  return request;
}

}  // namespace

Tensors::Tensors(const Result& result) {
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    items.emplace_back(i < result.names.size() ? result.names[i] : "", result.outputs[i]);
  }
}

Job Client::Join(const std::string& name, const JobOptions& options) {
  return Job(internal::JobMember::Join(dispatcher_, name, options));
}

Job& Job::operator=(Job&& other) noexcept {
  Job replaced(std::move(other));
  std::swap(member_, replaced.member_);
  return *this;
}

Job::~Job() {
  if (member_) member_->Quit();
}

int Job::rank() const { return member_->rank(); }
int Job::world_size() const { return member_->world_size(); }
uint64_t Job::epoch() const { return member_->epoch(); }
std::vector<int> Job::contributors() const { return member_->contributors(); }

Result Job::AllReduce(Tensors tensors, ReduceOptions options) {
  return member_->Perform(
      ReduceRound(Contribution::KIND_ALL_REDUCE, std::move(tensors), std::move(options)));
}

Result Job::Broadcast(Tensors tensors, int root, std::vector<Tensor> out, RoundTimeout timeout) {
  return member_->Perform(
      RoundOf(Contribution::KIND_BROADCAST, timeout, std::move(tensors), std::move(out), root));
}

Result Job::AllGather(Tensors tensors, std::vector<Tensor> out, RoundTimeout timeout) {
  return member_->Perform(
      RoundOf(Contribution::KIND_ALL_GATHER, timeout, std::move(tensors), std::move(out)));
}

void Job::Barrier(RoundTimeout timeout) {
  member_->Perform(RoundOf(Contribution::KIND_BARRIER, timeout));
}

Result Job::Reduce(Tensors tensors, int root, ReduceOptions options) {
  return member_->Perform(
      ReduceRound(Contribution::KIND_REDUCE, std::move(tensors), std::move(options), root));
}

Result Job::Gather(Tensors tensors, int root, GatherOptions options) {
  return member_->Perform(
      GatherRound(Contribution::KIND_GATHER, std::move(tensors), std::move(options), root));
}

Result Job::UnevenAllGather(Tensors tensors, std::vector<Tensor> out, RoundTimeout timeout) {
  return member_->Perform(GatherRound(Contribution::KIND_UNEVEN_ALL_GATHER, std::move(tensors),
                                      {true, std::move(out), timeout}));
}

Result Job::Scatter(Tensors tensors, int root, SplitOptions options) {
  return member_->Perform(
      SplitRound(Contribution::KIND_SCATTER, std::move(tensors), std::move(options), root));
}

Result Job::ReduceScatter(Tensors tensors, ReduceOptions options, std::vector<int64_t> sizes) {
  return member_->Perform(
      ReduceScatterRound(std::move(tensors), std::move(options), std::move(sizes)));
}

Result Job::AllToAll(Tensors tensors, SplitOptions options) {
  return member_->Perform(
      SplitRound(Contribution::KIND_ALL_TO_ALL, std::move(tensors), std::move(options)));
}

void Job::Send(Tensors tensors, int to, uint64_t tag, RoundTimeout timeout) {
  member_->Perform(SendRound(std::move(tensors), to, tag, timeout));
}

Result Job::Recv(int source, uint64_t tag, std::vector<Tensor> out, RoundTimeout timeout) {
  return member_->Perform(RecvRound(source, tag, std::move(out), timeout));
}

uint64_t Job::Init(Tensors weights, RoundTimeout timeout) {
  return member_->Perform(RoundOf(Contribution::KIND_INIT, timeout, std::move(weights))).step;
}

Result Job::Latest(RoundTimeout timeout) {
  return member_->Perform(RoundOf(Contribution::KIND_LATEST, timeout));
}

Result Job::Step(Tensors deltas, uint64_t key, const Optimizer& update, double weight) {
  return Step(std::move(deltas), key, update, StepOptions{.weight = weight});
}

Result Job::Step(Tensors deltas, uint64_t key, const Optimizer& update,
                 const StepOptions& options) {
  return member_->Perform(StepRound(std::move(deltas), key, update, options));
}

Future Job::SubmitAllReduce(Tensors tensors, ReduceOptions options) {
  return member_->Submit(
      ReduceRound(Contribution::KIND_ALL_REDUCE, std::move(tensors), std::move(options)));
}

Future Job::SubmitBroadcast(Tensors tensors, int root, std::vector<Tensor> out,
                            RoundTimeout timeout) {
  return member_->Submit(
      RoundOf(Contribution::KIND_BROADCAST, timeout, std::move(tensors), std::move(out), root));
}

Future Job::SubmitAllGather(Tensors tensors, std::vector<Tensor> out, RoundTimeout timeout) {
  return member_->Submit(
      RoundOf(Contribution::KIND_ALL_GATHER, timeout, std::move(tensors), std::move(out)));
}

Future Job::SubmitBarrier(RoundTimeout timeout) {
  return member_->Submit(RoundOf(Contribution::KIND_BARRIER, timeout));
}

Future Job::SubmitReduce(Tensors tensors, int root, ReduceOptions options) {
  return member_->Submit(
      ReduceRound(Contribution::KIND_REDUCE, std::move(tensors), std::move(options), root));
}

Future Job::SubmitGather(Tensors tensors, int root, GatherOptions options) {
  return member_->Submit(
      GatherRound(Contribution::KIND_GATHER, std::move(tensors), std::move(options), root));
}

Future Job::SubmitUnevenAllGather(Tensors tensors, std::vector<Tensor> out, RoundTimeout timeout) {
  return member_->Submit(GatherRound(Contribution::KIND_UNEVEN_ALL_GATHER, std::move(tensors),
                                     {true, std::move(out), timeout}));
}

Future Job::SubmitScatter(Tensors tensors, int root, SplitOptions options) {
  return member_->Submit(
      SplitRound(Contribution::KIND_SCATTER, std::move(tensors), std::move(options), root));
}

Future Job::SubmitReduceScatter(Tensors tensors, ReduceOptions options,
                                std::vector<int64_t> sizes) {
  return member_->Submit(
      ReduceScatterRound(std::move(tensors), std::move(options), std::move(sizes)));
}

Future Job::SubmitAllToAll(Tensors tensors, SplitOptions options) {
  return member_->Submit(
      SplitRound(Contribution::KIND_ALL_TO_ALL, std::move(tensors), std::move(options)));
}

Future Job::SubmitSend(Tensors tensors, int to, uint64_t tag, RoundTimeout timeout) {
  return member_->Submit(SendRound(std::move(tensors), to, tag, timeout));
}

Future Job::SubmitRecv(int source, uint64_t tag, std::vector<Tensor> out, RoundTimeout timeout) {
  return member_->Submit(RecvRound(source, tag, std::move(out), timeout));
}

Future Job::SubmitStep(Tensors deltas, uint64_t key, const Optimizer& update, double weight) {
  return SubmitStep(std::move(deltas), key, update, StepOptions{.weight = weight});
}

Future Job::SubmitStep(Tensors deltas, uint64_t key, const Optimizer& update,
                       const StepOptions& options) {
  return member_->Submit(StepRound(std::move(deltas), key, update, options));
}

void Job::Leave() { member_->Leave(); }

}  // namespace fanfold
