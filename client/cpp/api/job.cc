#include "fanfold/job.h"

#include "client/cpp/calls/codec.h"
#include "client/cpp/rounds/job_member.h"
#include "fanfold/client.h"

namespace fanfold {
namespace {

using internal::RoundRequest;
using v1::Contribution;

RoundRequest RoundOf(Contribution::Kind kind, Tensors tensors = std::vector<Tensors::Named>(),
                     std::vector<Tensor> out = {}) {
  RoundRequest request{.tensors = std::move(tensors.items), .out = std::move(out)};
  request.header.set_kind(kind);
  return request;
}

RoundRequest ReduceRound(Tensors tensors, ReduceOptions options) {
  RoundRequest request =
      RoundOf(Contribution::KIND_ALL_REDUCE, std::move(tensors), std::move(options.out));
  request.header.set_op(std::move(options.op));
  request.header.set_weight(options.weight);
  request.header.set_key(options.key.value_or(0));
  request.has_key = options.key.has_value();
  request.compress = std::move(options.compress);
  request.feedback = std::move(options.feedback);
  return request;
}

RoundRequest BroadcastRound(Tensors tensors, int root, std::vector<Tensor> out) {
  RoundRequest request = RoundOf(Contribution::KIND_BROADCAST, std::move(tensors), std::move(out));
  request.header.set_root(root);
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
  RoundRequest request = RoundOf(Contribution::KIND_STEP, std::move(deltas));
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
  return member_->Perform(ReduceRound(std::move(tensors), std::move(options)));
}

Result Job::Broadcast(Tensors tensors, int root, std::vector<Tensor> out) {
  return member_->Perform(BroadcastRound(std::move(tensors), root, std::move(out)));
}

Result Job::AllGather(Tensors tensors, std::vector<Tensor> out) {
  return member_->Perform(
      RoundOf(Contribution::KIND_ALL_GATHER, std::move(tensors), std::move(out)));
}

void Job::Barrier() { member_->Perform(RoundOf(Contribution::KIND_BARRIER)); }

uint64_t Job::Init(Tensors weights) {
  return member_->Perform(RoundOf(Contribution::KIND_INIT, std::move(weights))).step;
}

Result Job::Latest() { return member_->Perform(RoundOf(Contribution::KIND_LATEST)); }

Result Job::Step(Tensors deltas, uint64_t key, const Optimizer& update, double weight) {
  return Step(std::move(deltas), key, update, StepOptions{.weight = weight});
}

Result Job::Step(Tensors deltas, uint64_t key, const Optimizer& update,
                 const StepOptions& options) {
  return member_->Perform(StepRound(std::move(deltas), key, update, options));
}

Future Job::SubmitAllReduce(Tensors tensors, ReduceOptions options) {
  return member_->Submit(ReduceRound(std::move(tensors), std::move(options)));
}

Future Job::SubmitBroadcast(Tensors tensors, int root, std::vector<Tensor> out) {
  return member_->Submit(BroadcastRound(std::move(tensors), root, std::move(out)));
}

Future Job::SubmitAllGather(Tensors tensors, std::vector<Tensor> out) {
  return member_->Submit(
      RoundOf(Contribution::KIND_ALL_GATHER, std::move(tensors), std::move(out)));
}

Future Job::SubmitBarrier() { return member_->Submit(RoundOf(Contribution::KIND_BARRIER)); }

Future Job::SubmitStep(Tensors deltas, uint64_t key, const Optimizer& update, double weight) {
  return SubmitStep(std::move(deltas), key, update, StepOptions{.weight = weight});
}

Future Job::SubmitStep(Tensors deltas, uint64_t key, const Optimizer& update,
                       const StepOptions& options) {
  return member_->Submit(StepRound(std::move(deltas), key, update, options));
}

void Job::Leave() { member_->Leave(); }

}  // namespace fanfold
