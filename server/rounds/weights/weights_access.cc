#include "server/rounds/weights/weights_access.h"

#include <spdlog/spdlog.h>

#include "absl/hash/hash.h"
#include "base/status.h"
#include "kernels/core/scalar.h"
#include "server/rounds/weights/ties.h"

namespace fanfold::server {
namespace {

bool IsAveraged(const Contribution& step, const NamedTensor& weight) {
  return !IsFloat(weight.layout().dtype) || std::ranges::binary_search(step.average, weight.name);
}

// WeightUpdate::difference, without its data.
NamedTensor DifferenceOf(const Contribution& step, const NamedTensor& weight) {
  NamedTensor difference{weight.name, {weight.tensor.dtype, weight.tensor.shape}};
  if (!IsAveraged(step, weight)) difference.Compress(step.compression);
  return difference;
}

bool LeavesMaster(const NamedTensor& difference) {
  return difference.encoding != nullptr || kernels::IsHalf(difference.layout().dtype);
}

}  // namespace

std::vector<std::string_view> StatePrefixes(const kernels::Node& optimizer) {
  if (IsAdam(optimizer)) return {kAdamMeanPrefix, kAdamSquarePrefix};
  const bool momentum = std::ranges::any_of(optimizer.attributes, [](const auto& attribute) {
    return attribute.name == "momentum" && attribute.value != kernels::Attribute::Value(0.0);
  });
  if (momentum) return {kVelocityPrefix};
  return {};
}

std::vector<std::string_view> StatePrefixes(const Contribution& step, const NamedTensor& weight) {
  return IsAveraged(step, weight) ? std::vector<std::string_view>() : StatePrefixes(step.optimizer);
}

StepBytes BytesOfStep(const Contribution& step, const NamedTensor& weight) {
  const NamedTensor difference = DifferenceOf(step, weight);
  const int64_t own = weight.tensor.byte_count();
  const int64_t wide =
      weight.tensor.size() * ElementBytes(kernels::ComputeDType(weight.tensor.dtype));
  const int64_t kept =
      own + wide * (std::ssize(StatePrefixes(step, weight)) + (LeavesMaster(difference) ? 1 : 0));
  if (difference.encoding == nullptr) return {kept};
  return {kept, difference.tensor.byte_count(), own};
}

WeightsAccess::WeightsAccess(JobContext& context, const Key& prefix, bool writes,
                             std::span<const std::string> added)
    : context_(context), prefix_(prefix) {
  for (const std::string& name : added) transaction_.Add(KeyOf(name)).writes = true;
  context_.store.ClaimAndWait(transaction_, prefix_, writes);
}

WeightsAccess::~WeightsAccess() {
  if (!committed_) context_.store.Abort(transaction_);
}

absl::Status WeightsAccess::Commit() {
  committed_ = true;
  return context_.store.Commit(transaction_);
}

absl::Status WeightsAccess::SaveAndCommit(bool must_be_durable) {
  if (context_.checkpointer == nullptr) return Commit();
  FANFOLD_RETURN_IF_ERROR(context_.store.Prepare(transaction_));
  StepState state{prefix_};
  for (const std::string_view start : {kWeightsPrefix, kOptimizerPrefix})
    state.replaced.push_back(KeyOf(start).name);
  for (const auto& [key, claim] : transaction_.claims) {
    const Resident next =
        claim.replacement ? Resident{*claim.replacement, claim.next_version} : claim.resident;
    if (next.version != 0 && !claim.erase && IsOwn(key)) state.tensors.emplace(key, next);
  }
  const Clock::time_point start = Clock::now();
  absl::Status saved = context_.checkpointer->steps().Write(state, [&] { return Commit(); });
  context_.metrics.CountDurableStep(saved.ok(), Clock::now() - start);
  if (saved.ok()) return saved;
  spdlog::error("the weights under {} were not saved: {}", base::Quote(prefix_.name),
                std::string(saved.message()));
  return must_be_durable ? base::Annotate(saved, "the weights stay as they were") : Commit();
}

Key WeightsAccess::KeyOf(std::string_view name) const {
  return {prefix_.name_space, base::Cat(prefix_.name, name)};
}

const kernels::Tensor* WeightsAccess::Find(std::string_view name) const {
  const auto found = transaction_.claims.find(KeyOf(name));
  const bool exists = found != transaction_.claims.end() && found->second.resident.version != 0;
  return exists ? &found->second.resident.tensor : nullptr;
}

bool WeightsAccess::Has(std::string_view name, const kernels::Tensor& like) const {
  const kernels::Tensor* found = Find(name);
  return found != nullptr && found->dtype == like.dtype && found->shape == like.shape;
}

absl::StatusOr<kernels::Tensor> WeightsAccess::Read(std::string_view name,
                                                    const kernels::Tensor& like) const {
  const kernels::Tensor* found = Find(name);
  if (found == nullptr) return kernels::Tensor{like.dtype, like.shape};
  if (found->dtype != like.dtype || found->shape != like.shape) {
    return absl::FailedPreconditionError(
        base::Cat("the resident ", NamedTensor{KeyOf(name).name, *found}.Describe(), " should be ",
                  NamedTensor{"", like}.Describe()));
  }
  if (!kernels::OnDevice(found->data)) return *found;
  FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor copy,
                           context_.pool.AllocateTensor(like.dtype, like.shape));
  FANFOLD_RETURN_IF_ERROR(context_.resident_memory.Copy(found->data, copy.data, copy.byte_count()));
  return copy;
}

absl::StatusOr<uint64_t> WeightsAccess::Step() const {
  if (Find(kStepName) == nullptr)
    return absl::FailedPreconditionError(
        "it has no weights; init sets them, and only --state-dir keeps them over a restart");
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor step, Read(kStepName, {DType::kInt64}));
  return step.elements<uint64_t>()[0];
}

std::vector<std::string> WeightsAccess::WeightNames() const {
  const std::string start = KeyOf(kWeightsPrefix).name;
  std::vector<std::string> names;
  for (const auto& [key, claim] : transaction_.claims) {
    if (claim.resident.version != 0 && key.name.starts_with(start))
      names.push_back(key.name.substr(start.size()));
  }
  return names;
}

std::map<std::string, NamedTensor> WeightsAccess::WeightsByName() const {
  std::map<std::string, NamedTensor> weights;
  for (const std::string& name : WeightNames())
    weights[name] = {name, *Find(base::Cat(kWeightsPrefix, name))};
  return weights;
}

uint64_t WeightsAccess::WeightsVersion(uint64_t salt) const {
  const std::string start = KeyOf(kWeightsPrefix).name;
  std::vector<uint64_t> versions = {salt};
  for (const auto& [key, claim] : transaction_.claims) {
    if (claim.resident.version != 0 && key.name.starts_with(start))
      versions.push_back(claim.resident.version);
  }
  return std::max<uint64_t>(absl::Hash<std::vector<uint64_t>>()(versions), 1);
}

absl::Status WeightsAccess::AddWeightsTo(RoundOutput& output) const {
  for (const std::string& name : WeightNames()) {
    const std::string stored = base::Cat(kWeightsPrefix, name);
    const auto& replacement = transaction_.claims.at(KeyOf(stored)).replacement;
    FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor weight,
                             replacement ? *replacement : Read(stored, *Find(stored)));
    output.items.push_back({name, weight});
  }
  output.ties = FindTies(output.items);
  return absl::OkStatus();
}

absl::StatusOr<WeightUpdate> WeightsAccess::RenewWeight(const Contribution& step, size_t item,
                                                        MergedTensors& deltas) {
  const auto renew = [&](std::string_view name,
                         const kernels::Tensor& like) -> absl::StatusOr<kernels::Tensor> {
    kernels::Tensor tensor{like.dtype, like.shape, deltas.Recycle(item, like)};
    if (tensor.data == nullptr) {
      FANFOLD_ASSIGN_OR_RETURN(tensor.data, context_.pool.AllocateInsteadOfIdle(like.byte_count()));
    }
    Replace(name, tensor);
    return tensor;
  };
  const std::string weight_name = base::Cat(kWeightsPrefix, step.items[item].name);
  const NamedTensor named{step.items[item].name, *Find(weight_name)};
  const kernels::Tensor& weight = named.tensor;
  WeightUpdate update{IsAveraged(step, named)};
  update.weight.resident_name = KeyOf(weight_name).name;
  FANFOLD_ASSIGN_OR_RETURN(update.weight.before, Read(weight_name, weight));
  FANFOLD_ASSIGN_OR_RETURN(update.weight.after, renew(weight_name, weight));
  update.difference = DifferenceOf(step, named);
  if (kernels::Tensor& bytes = update.difference.tensor; update.difference.encoding != nullptr) {
    FANFOLD_ASSIGN_OR_RETURN(bytes.data, context_.pool.Allocate(bytes.byte_count()));
  }
  FANFOLD_RETURN_IF_ERROR(RenewMaster(named.name, renew, update));

  const kernels::Tensor wide{kernels::ComputeDType(weight.dtype), weight.shape};
  for (std::string_view prefix : StatePrefixes(step, named)) {
    // Checkpoints may hold 16-bit state.
    const std::string name = base::Cat(prefix, named.name);
    const kernels::Tensor* found = Find(name);
    const DType stored = found != nullptr && IsFloat(found->dtype) ? found->dtype : wide.dtype;
    WeightUpdate::Change& state = update.state.emplace_back();
    state.resident_name = KeyOf(name).name;
    FANFOLD_ASSIGN_OR_RETURN(state.before, Read(name, {stored, wide.shape}));
    FANFOLD_ASSIGN_OR_RETURN(state.after, renew(name, wide));
  }
  return update;
}

absl::Status WeightsAccess::RenewMaster(const std::string& weight_name, Renewer renew,
                                        WeightUpdate& update) {
  const kernels::Tensor& weight = update.weight.before;
  const kernels::Tensor wide{kernels::ComputeDType(weight.dtype), weight.shape};
  const std::string master = base::Cat(kMasterPrefix, weight_name);
  const std::string sent = base::Cat(kSentPrefix, weight_name);
  // Tensors of another dtype or shape belong to a weight that has since been replaced.
  if (IsFloat(weight.dtype) && Has(master, wide)) {
    FANFOLD_ASSIGN_OR_RETURN(update.master.before, Read(master, wide));
  }
  if (Has(sent, weight)) {
    FANFOLD_ASSIGN_OR_RETURN(update.sent, Read(sent, weight));
  }
  if (LeavesMaster(update.difference)) {
    FANFOLD_ASSIGN_OR_RETURN(update.master.after, renew(master, wide));
  } else {
    EraseIfAny(master);
  }
  // What was sent shares the weight's memory.
  update.difference.encoding != nullptr ? Replace(sent, update.weight.after) : EraseIfAny(sent);
  return absl::OkStatus();
}

void WeightsAccess::Replace(std::string_view name, kernels::Tensor tensor) {
  Store::Claim& claim = transaction_.claims.at(KeyOf(name));
  claim.replacement = std::move(tensor);
  claim.erase = false;
}

void WeightsAccess::EraseIfAny(std::string_view name) {
  if (Find(name) != nullptr) transaction_.claims.at(KeyOf(name)).erase = true;
}

bool WeightsAccess::IsOwn(const Key& key) const {
  const std::optional<JobTensorName> name = ParseJobTensorName(key.name);
  return name && prefix_.name.size() + name->rest.size() == key.name.size();
}

bool WeightsAccess::EraseWhere(absl::FunctionRef<bool(const Key&)> wanted) {
  bool any = false;
  for (auto& [key, claim] : transaction_.claims) {
    claim.erase = claim.resident.version != 0 && wanted(key);
    any |= claim.erase;
  }
  return any;
}

bool WeightsAccess::EraseFragment() {
  return EraseWhere([&](const Key& key) { return IsOwn(key); });
}

bool WeightsAccess::EraseJob() {
  return EraseWhere([](const Key& key) { return ParseJobTensorName(key.name).has_value(); });
}

}  // namespace fanfold::server
