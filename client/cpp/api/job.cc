#include "fanfold/job.h"

#include <cmath>

#include "client/cpp/calls/codec.h"
#include "client/cpp/fail.h"
#include "client/cpp/rounds/fragment_members.h"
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

void WriteMerge(const StepOptions& options, Contribution& out) {
  if (options.merge == "median") {
    out.set_merge(options.merge);
  } else if (options.merge != "mean") {
    internal::FailInvalid("merge must be mean or median, not ", base::Quote(options.merge));
  }
  if (!options.clip_norm) return;
  if (!std::isfinite(*options.clip_norm) || *options.clip_norm <= 0) {
    internal::FailInvalid("clip_norm must be finite and above 0, not ", *options.clip_norm);
  }
  out.set_clip_norm(*options.clip_norm);
}

RoundRequest StepRound(Tensors deltas, uint64_t key, const Optimizer& update,
                       const StepOptions& options) {
  RoundRequest request =
      RoundOf(Contribution::KIND_STEP, options.timeout, std::move(deltas), options.out);
  request.header.set_fragment(options.fragment);
  WriteMerge(options, request.header);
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
  return Job(std::make_shared<internal::FragmentMembers>(dispatcher_, name, options));
}

Job& Job::operator=(Job&& other) noexcept {
  Job replaced(std::move(other));
  std::swap(members_, replaced.members_);
  return *this;
}

Job::~Job() {
  if (members_) members_->Quit();
}

int Job::rank() const { return members_->first().rank(); }
int Job::world_size() const { return members_->first().world_size(); }
uint64_t Job::epoch() const { return members_->first().epoch(); }
std::vector<int> Job::contributors() const { return members_->contributors(); }

Result Job::AllReduce(Tensors tensors, ReduceOptions options) {
  return members_->Perform(
      ReduceRound(Contribution::KIND_ALL_REDUCE, std::move(tensors), std::move(options)));
}

Result Job::Broadcast(Tensors tensors, int root, std::vector<Tensor> out, RoundTimeout timeout) {
  return members_->Perform(
      RoundOf(Contribution::KIND_BROADCAST, timeout, std::move(tensors), std::move(out), root));
}

Result Job::AllGather(Tensors tensors, std::vector<Tensor> out, RoundTimeout timeout) {
  return members_->Perform(
      RoundOf(Contribution::KIND_ALL_GATHER, timeout, std::move(tensors), std::move(out)));
}

void Job::Barrier(RoundTimeout timeout) {
  members_->Perform(RoundOf(Contribution::KIND_BARRIER, timeout));
}

Result Job::Reduce(Tensors tensors, int root, ReduceOptions options) {
  return members_->Perform(
      ReduceRound(Contribution::KIND_REDUCE, std::move(tensors), std::move(options), root));
}

Result Job::Gather(Tensors tensors, int root, GatherOptions options) {
  return members_->Perform(
      GatherRound(Contribution::KIND_GATHER, std::move(tensors), std::move(options), root));
}

Result Job::UnevenAllGather(Tensors tensors, std::vector<Tensor> out, RoundTimeout timeout) {
  return members_->Perform(GatherRound(Contribution::KIND_UNEVEN_ALL_GATHER, std::move(tensors),
                                       {true, std::move(out), timeout}));
}

Result Job::Scatter(Tensors tensors, int root, SplitOptions options) {
  return members_->Perform(
      SplitRound(Contribution::KIND_SCATTER, std::move(tensors), std::move(options), root));
}

Result Job::ReduceScatter(Tensors tensors, ReduceOptions options, std::vector<int64_t> sizes) {
  return members_->Perform(
      ReduceScatterRound(std::move(tensors), std::move(options), std::move(sizes)));
}

Result Job::AllToAll(Tensors tensors, SplitOptions options) {
  return members_->Perform(
      SplitRound(Contribution::KIND_ALL_TO_ALL, std::move(tensors), std::move(options)));
}

void Job::Send(Tensors tensors, int to, uint64_t tag, RoundTimeout timeout) {
  members_->Perform(SendRound(std::move(tensors), to, tag, timeout));
}

Result Job::Recv(int source, uint64_t tag, std::vector<Tensor> out, RoundTimeout timeout) {
  return members_->Perform(RecvRound(source, tag, std::move(out), timeout));
}

uint64_t Job::Init(Tensors weights, RoundTimeout timeout) {
  return InitFragment(std::move(weights), {.timeout = timeout});
}

uint64_t Job::InitFragment(Tensors weights, const InitOptions& options) {
  RoundRequest request = RoundOf(Contribution::KIND_INIT, options.timeout, std::move(weights));
  request.header.set_fragment(options.fragment);
  return members_->Perform(std::move(request)).step;
}

Result Job::Latest(RoundTimeout timeout) { return LatestOfFragment({.timeout = timeout}); }

Result Job::LatestOfFragment(const LatestOptions& options) {
  RoundRequest request = RoundOf(Contribution::KIND_LATEST, options.timeout);
  request.header.set_fragment(options.fragment);
  request.out = options.out;
  return members_->Perform(std::move(request));
}

Result Job::Step(Tensors deltas, uint64_t key, const Optimizer& update, double weight) {
  return Step(std::move(deltas), key, update, StepOptions{.weight = weight});
}

Result Job::Step(Tensors deltas, uint64_t key, const Optimizer& update,
                 const StepOptions& options) {
  return members_->Perform(StepRound(std::move(deltas), key, update, options));
}

Future Job::SubmitAllReduce(Tensors tensors, ReduceOptions options) {
  return members_->Submit(
      ReduceRound(Contribution::KIND_ALL_REDUCE, std::move(tensors), std::move(options)));
}

Future Job::SubmitBroadcast(Tensors tensors, int root, std::vector<Tensor> out,
                            RoundTimeout timeout) {
  return members_->Submit(
      RoundOf(Contribution::KIND_BROADCAST, timeout, std::move(tensors), std::move(out), root));
}

Future Job::SubmitAllGather(Tensors tensors, std::vector<Tensor> out, RoundTimeout timeout) {
  return members_->Submit(
      RoundOf(Contribution::KIND_ALL_GATHER, timeout, std::move(tensors), std::move(out)));
}

Future Job::SubmitBarrier(RoundTimeout timeout) {
  return members_->Submit(RoundOf(Contribution::KIND_BARRIER, timeout));
}

Future Job::SubmitReduce(Tensors tensors, int root, ReduceOptions options) {
  return members_->Submit(
      ReduceRound(Contribution::KIND_REDUCE, std::move(tensors), std::move(options), root));
}

Future Job::SubmitGather(Tensors tensors, int root, GatherOptions options) {
  return members_->Submit(
      GatherRound(Contribution::KIND_GATHER, std::move(tensors), std::move(options), root));
}

Future Job::SubmitUnevenAllGather(Tensors tensors, std::vector<Tensor> out, RoundTimeout timeout) {
  return members_->Submit(GatherRound(Contribution::KIND_UNEVEN_ALL_GATHER, std::move(tensors),
                                      {true, std::move(out), timeout}));
}

Future Job::SubmitScatter(Tensors tensors, int root, SplitOptions options) {
  return members_->Submit(
      SplitRound(Contribution::KIND_SCATTER, std::move(tensors), std::move(options), root));
}

Future Job::SubmitReduceScatter(Tensors tensors, ReduceOptions options,
                                std::vector<int64_t> sizes) {
  return members_->Submit(
      ReduceScatterRound(std::move(tensors), std::move(options), std::move(sizes)));
}

Future Job::SubmitAllToAll(Tensors tensors, SplitOptions options) {
  return members_->Submit(
      SplitRound(Contribution::KIND_ALL_TO_ALL, std::move(tensors), std::move(options)));
}

Future Job::SubmitSend(Tensors tensors, int to, uint64_t tag, RoundTimeout timeout) {
  return members_->Submit(SendRound(std::move(tensors), to, tag, timeout));
}

Future Job::SubmitRecv(int source, uint64_t tag, std::vector<Tensor> out, RoundTimeout timeout) {
  return members_->Submit(RecvRound(source, tag, std::move(out), timeout));
}

Future Job::SubmitStep(Tensors deltas, uint64_t key, const Optimizer& update, double weight) {
  return SubmitStep(std::move(deltas), key, update, StepOptions{.weight = weight});
}

Future Job::SubmitStep(Tensors deltas, uint64_t key, const Optimizer& update,
                       const StepOptions& options) {
  return members_->Submit(StepRound(std::move(deltas), key, update, options));
}

void Job::Leave() { members_->Leave(); }

}  // namespace fanfold
