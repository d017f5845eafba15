#include "server/rounds/elastic/weights_access.h"

#include "absl/hash/hash.h"
#include "base/status.h"
#include "kernels/core/scalar.h"
#include "server/rounds/elastic/ties.h"

namespace fanfold::server {
namespace {

bool IsAveraged(const Contribution& step, const NamedTensor& mean) {
  return !IsFloat(mean.tensor.dtype) || std::ranges::binary_search(step.average, mean.name);
}

// WeightUpdate::difference, without its data.
NamedTensor DifferenceOf(const Contribution& step, const NamedTensor& mean,
                         const kernels::Tensor& weight) {
  NamedTensor difference{mean.name, {weight.dtype, weight.shape}};
  if (!IsAveraged(step, mean)) difference.Compress(step.compression);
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

std::vector<std::string_view> StatePrefixes(const Contribution& step, const NamedTensor& mean) {
  return IsAveraged(step, mean) ? std::vector<std::string_view>() : StatePrefixes(step.optimizer);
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

int64_t WeightsAccess::RenewedBytes(const Contribution& step, const NamedTensor& mean) const {
  const kernels::Tensor& weight = *Find(base::Cat(kWeightsPrefix, mean.name));
  const NamedTensor difference = DifferenceOf(step, mean, weight);
  const int64_t wide_tensors =
      std::ssize(StatePrefixes(step, mean)) + (LeavesMaster(difference) ? 1 : 0);
  return weight.byte_count() + wide_tensors * mean.tensor.byte_count() +
         (difference.encoding != nullptr ? difference.tensor.byte_count() : 0);
}

absl::StatusOr<kernels::Tensor> WeightsAccess::Renew(std::string_view name,
                                                     const kernels::Tensor& like) {
  FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor tensor,
                           context_.pool.AllocateTensor(like.dtype, like.shape));
  Replace(name, tensor);
  return tensor;
}

absl::StatusOr<WeightUpdate> WeightsAccess::RenewWeight(const Contribution& step,
                                                        const NamedTensor& mean) {
  WeightUpdate update{mean.tensor, IsAveraged(step, mean)};
  const std::string weight_name = base::Cat(kWeightsPrefix, mean.name);
  const kernels::Tensor& weight = *Find(weight_name);
  update.weight.resident_name = KeyOf(weight_name).name;
  FANFOLD_ASSIGN_OR_RETURN(update.weight.before, Read(weight_name, weight));
  FANFOLD_ASSIGN_OR_RETURN(update.weight.after, Renew(weight_name, weight));
  update.difference = DifferenceOf(step, mean, weight);
  if (kernels::Tensor& bytes = update.difference.tensor; update.difference.encoding != nullptr) {
    FANFOLD_ASSIGN_OR_RETURN(bytes.data, context_.pool.Allocate(bytes.byte_count()));
  }
  FANFOLD_RETURN_IF_ERROR(RenewMaster(mean.name, update));

  const kernels::Tensor wide{kernels::ComputeDType(weight.dtype), weight.shape};
  for (std::string_view prefix : StatePrefixes(step, mean)) {
    // Checkpoints may hold 16-bit state.
    const std::string name = base::Cat(prefix, mean.name);
    const kernels::Tensor* found = Find(name);
    const DType stored = found != nullptr && IsFloat(found->dtype) ? found->dtype : wide.dtype;
    WeightUpdate::Change& state = update.state.emplace_back();
    state.resident_name = KeyOf(name).name;
    FANFOLD_ASSIGN_OR_RETURN(state.before, Read(name, {stored, wide.shape}));
    FANFOLD_ASSIGN_OR_RETURN(state.after, Renew(name, wide));
  }
  return update;
}

absl::Status WeightsAccess::RenewMaster(const std::string& weight_name, WeightUpdate& update) {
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
    FANFOLD_ASSIGN_OR_RETURN(update.master.after, Renew(master, wide));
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

bool WeightsAccess::EraseAll() {
  bool any = false;
  for (auto& [key, claim] : transaction_.claims) {
    const std::string_view name = std::string_view(key.name).substr(prefix_.name.size());
    const bool ours =
        name == kStepName || name.starts_with(kWeightsPrefix) || name.starts_with(kOptimizerPrefix);
    claim.erase = ours && claim.resident.version != 0;
    any |= claim.erase;
  }
  return any;
}

}  // namespace fanfold::server
