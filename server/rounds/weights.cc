#include "server/rounds/weights.h"

#include <cstring>
#include <map>

#include "absl/strings/str_replace.h"
#include "base/status.h"

namespace fanfold::server {
namespace {

// These names are in users' checkpoints.
constexpr std::string_view kStepName = "step";
constexpr std::string_view kWeightsPrefix = "weights/";
constexpr std::string_view kOptimizerPrefix = "optimizer/";
constexpr std::string_view kAdamStepName = "optimizer/adam_step";
constexpr std::string_view kVelocityPrefix = "optimizer/velocity/";
constexpr std::string_view kAdamMeanPrefix = "optimizer/adam_m/";
constexpr std::string_view kAdamSquarePrefix = "optimizer/adam_v/";

bool IsAdam(const kernels::Node& optimizer) { return optimizer.op == "apply_adam"; }

// Of the tensors that the optimizer changes for each weight, in the order of its operands.
std::vector<std::string_view> StatePrefixes(const kernels::Node& optimizer) {
  if (IsAdam(optimizer)) return {kWeightsPrefix, kAdamMeanPrefix, kAdamSquarePrefix};
  const bool momentum = std::ranges::any_of(optimizer.attributes, [](const auto& attribute) {
    return attribute.name == "momentum" && attribute.value != kernels::Attribute::Value(0.0);
  });
  if (momentum) return {kWeightsPrefix, kVelocityPrefix};
  return {kWeightsPrefix};
}

// They stand in for every run of a state that does not exist yet.
absl::StatusOr<kernels::Buffer> Zeros(kernels::BufferPool& pool, std::span<const ItemRun> runs) {
  int64_t count = 1;
  for (const ItemRun& run : runs) count = std::max(count, run.count);
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor zeros,
                           pool.AllocateTensor(DType::kInt64, {count}));
  std::memset(zeros.data.get(), 0, zeros.byte_count());
  return zeros.data;
}

absl::StatusOr<kernels::Tensor> Count(kernels::BufferPool& pool, int64_t value) {
  FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor count, pool.AllocateTensor(DType::kInt64, {}));
  count.elements<int64_t>()[0] = value;
  return count;
}

// The op checks its own settings, so one element is put through it.
absl::Status CheckOptimizer(const kernels::Node& optimizer, Workshop& workshop) {
  if (!IsAdam(optimizer) && optimizer.op != "apply_sgd")
    return base::Invalid("the optimizer must be apply_sgd or apply_adam, not ",
                         base::Quote(optimizer.op));
  const size_t operands = StatePrefixes(optimizer).size() + (IsAdam(optimizer) ? 1 : 0);
  for (const auto& [name, value] : optimizer.attributes) {
    if (operands == 1 && name == "nesterov" && value == kernels::Attribute::Value(true))
      return base::Invalid("nesterov needs a momentum above 0");
  }
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor zero, Count(workshop.parts.pool, 0));
  std::vector<Arithmetic::Change> state(operands, {zero.data});
  return workshop.arithmetic.Update(optimizer, DType::kFloat64, 1, zero.data, state);
}

}  // namespace

// A claim on all of the job's tensors. Names are relative to the job.
class Weights::Access {
 public:
  // `added` are names that may not exist yet.
  Access(const Weights& weights, bool writes, std::span<const std::string> added = {})
      : parts_(weights.workshop_.parts), prefix_(weights.prefix_) {
    for (const std::string& name : added) transaction_.Add(KeyOf(name)).writes = true;
    parts_.store.ClaimAndWait(transaction_, prefix_, writes);
  }
  Access(const Access&) = delete;
  ~Access() {
    if (!committed_) parts_.store.Abort(transaction_);
  }

  absl::Status Commit() {
    committed_ = true;
    return parts_.store.Commit(transaction_);
  }

  // Null if there is none. Its bytes may be on the device.
  const kernels::Tensor* Find(std::string_view name) const {
    const auto found = transaction_.claims.find(KeyOf(name));
    const bool exists = found != transaction_.claims.end() && found->second.resident.version != 0;
    return exists ? &found->second.resident.tensor : nullptr;
  }

  // In host memory. It has no data if there is none.
  absl::StatusOr<kernels::Tensor> Read(std::string_view name, const kernels::Tensor& like) const {
    const kernels::Tensor* found = Find(name);
    if (found == nullptr) return kernels::Tensor{like.dtype, like.shape};
    if (found->dtype != like.dtype || found->shape != like.shape) {
      return absl::FailedPreconditionError(
          base::Cat("the resident ", NamedTensor{KeyOf(name).name, *found}.Describe(),
                    " should be ", NamedTensor{"", like}.Describe()));
    }
    if (!kernels::OnDevice(found->data)) return *found;
    FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor copy,
                             parts_.pool.AllocateTensor(like.dtype, like.shape));
    FANFOLD_RETURN_IF_ERROR(parts_.residence.Copy(found->data, copy.data, copy.byte_count()));
    return copy;
  }

  absl::StatusOr<uint64_t> Step() const {
    if (Find(kStepName) == nullptr)
      return absl::FailedPreconditionError(
          "it has no weights; init sets them, and only --state-dir keeps them over a restart");
    FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor step, Read(kStepName, {DType::kInt64}));
    return step.elements<uint64_t>()[0];
  }

  // Sorted.
  std::vector<std::string> WeightNames() const {
    const std::string start = KeyOf(kWeightsPrefix).name;
    std::vector<std::string> names;
    for (const auto& [key, claim] : transaction_.claims) {
      if (claim.resident.version != 0 && key.name.starts_with(start))
        names.push_back(key.name.substr(start.size()));
    }
    return names;
  }

  // With the replacements made so far.
  absl::Status AddWeightsTo(Outcome& outcome) const {
    for (const std::string& name : WeightNames()) {
      const std::string stored = base::Cat(kWeightsPrefix, name);
      const auto& replacement = transaction_.claims.at(KeyOf(stored)).replacement;
      FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor weight,
                               replacement ? *replacement : Read(stored, *Find(stored)));
      outcome.AddWhole(name, weight);
    }
    return absl::OkStatus();
  }

  void Replace(std::string_view name, kernels::Tensor tensor) {
    Store::Claim& claim = transaction_.claims.at(KeyOf(name));
    claim.replacement = std::move(tensor);
    claim.erase = false;
  }

  // Returns whether there was anything. Users' other tensors under the job's name stay.
  bool EraseAll() {
    bool any = false;
    for (auto& [key, claim] : transaction_.claims) {
      const std::string_view name = std::string_view(key.name).substr(prefix_.name.size());
      const bool ours = name == kStepName || name.starts_with(kWeightsPrefix) ||
                        name.starts_with(kOptimizerPrefix);
      claim.erase = ours && claim.resident.version != 0;
      any |= claim.erase;
    }
    return any;
  }

 private:
  Key KeyOf(std::string_view name) const {
    return {prefix_.name_space, base::Cat(prefix_.name, name)};
  }

  const Workshop::Parts& parts_;
  const Key& prefix_;
  Store::Transaction transaction_;
  bool committed_ = false;
};

Weights::Weights(Workshop& workshop, const Key& job, const std::atomic<bool>* over)
    : workshop_(workshop),
      prefix_{job.name_space, absl::StrReplaceAll(job.name, {{"%", "%25"}, {"/", "%2F"}}) + "/"},
      over_(over) {}

absl::Status Weights::CheckWanted() const {
  return over_ != nullptr && *over_ ? absl::AbortedError("it has ended") : absl::OkStatus();
}

int Weights::TensorsPerWeight(const kernels::Node& optimizer) {
  return static_cast<int>(StatePrefixes(optimizer).size());
}

absl::StatusOr<Outcome> Weights::Latest(bool with_tensors) const {
  const Access access(*this, false);
  Outcome outcome;
  FANFOLD_ASSIGN_OR_RETURN(outcome.step, access.Step());
  if (with_tensors) FANFOLD_RETURN_IF_ERROR(access.AddWeightsTo(outcome));
  return outcome;
}

absl::StatusOr<bool> Weights::Init(const Contribution& initial) const {
  std::vector<std::string> names = {std::string(kStepName)};
  for (const Contribution::Item& item : initial.items) {
    if (prefix_.name.size() + kVelocityPrefix.size() + item.name.size() > kMaxNameBytes) {
      return base::Invalid("with the job's, the name ", base::Quote(item.name),
                           " passes the limit of ", kMaxNameBytes, " bytes");
    }
    names.push_back(base::Cat(kWeightsPrefix, item.name));
  }
  Access access(*this, true, names);
  FANFOLD_RETURN_IF_ERROR(CheckWanted());
  if (access.Find(kStepName) != nullptr) return false;
  access.EraseAll();
  FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor step, Count(workshop_.parts.pool, 0));
  access.Replace(kStepName, std::move(step));
  for (size_t i = 0; i < initial.items.size(); ++i)
    access.Replace(names[i + 1], initial.items[i].tensor);
  FANFOLD_RETURN_IF_ERROR(access.Commit());
  Persist();
  return true;
}

absl::Status Weights::Check(const Access& access, const Contribution& mean) const {
  FANFOLD_ASSIGN_OR_RETURN(const uint64_t step, access.Step());
  if (mean.key != step) {
    const std::string message = base::Cat("the key is ", mean.key, ", but the weights are at step ",
                                          step, "; latest gives them");
    return mean.key < step ? absl::OutOfRangeError(message)
                           : absl::FailedPreconditionError(message);
  }
  std::map<std::string, NamedTensor> unmatched;
  for (const std::string& name : access.WeightNames())
    unmatched[name] = {name, *access.Find(base::Cat(kWeightsPrefix, name))};
  for (const Contribution::Item& item : mean.items) {
    const auto weight = unmatched.extract(item.name);
    if (!weight)
      return base::Invalid(item.Describe(), item.name.empty() ? ", which has no name," : "",
                           " is not among the weights");
    const kernels::Tensor& tensor = weight.mapped().tensor;
    if (tensor.dtype != item.tensor.dtype || tensor.shape != item.tensor.shape)
      return base::Invalid(item.Describe(), " does not match the weight ",
                           weight.mapped().Describe());
    if (tensor.dtype == DType::kBool)
      return base::Invalid(item.Describe(), " cannot take a step; leave it out");
  }
  for (const auto& [name, weight] : unmatched) {
    if (IsFloat(weight.tensor.dtype))
      return base::Invalid("nothing was given for the weight ", weight.Describe());
  }
  return CheckOptimizer(mean.optimizer, workshop_);
}

absl::Status Weights::CheckStep(const Contribution& mean) const {
  return Check(Access(*this, false), mean);
}

absl::StatusOr<Outcome> Weights::Step(const Contribution& mean) const {
  kernels::BufferPool& pool = workshop_.parts.pool;
  const bool adam = IsAdam(mean.optimizer);
  const std::vector<std::string_view> prefixes = StatePrefixes(mean.optimizer);
  const auto prefixes_of = [&](const NamedTensor& item) {
    return std::span(prefixes).first(IsFloat(item.tensor.dtype) ? prefixes.size() : 1);
  };
  std::vector<std::string> names = {std::string(kAdamStepName)};
  for (const Contribution::Item& item : mean.items) {
    for (std::string_view prefix : prefixes_of(item)) names.push_back(base::Cat(prefix, item.name));
  }
  Access access(*this, true, names);
  FANFOLD_RETURN_IF_ERROR(Check(access, mean));

  std::vector<std::vector<Arithmetic::Change>> changes;  // By item.
  bool fresh = false;
  for (const Contribution::Item& item : mean.items) {
    changes.emplace_back();
    for (std::string_view prefix : prefixes_of(item)) {
      const std::string name = base::Cat(prefix, item.name);
      FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor before, access.Read(name, item.tensor));
      FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor after,
                               pool.AllocateTensor(before.dtype, before.shape));
      changes.back().push_back({before.data, after.data});
      access.Replace(name, after);
      fresh |= before.data == nullptr;
    }
  }
  FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor adam_step, access.Read(kAdamStepName, {DType::kInt64}));
  const std::vector<ItemRun> runs = CutIntoRuns(mean.items);
  kernels::Buffer zeros;
  if (fresh || (adam && adam_step.data == nullptr)) {
    FANFOLD_ASSIGN_OR_RETURN(zeros, Zeros(pool, runs));
  }
  if (adam_step.data == nullptr) adam_step.data = zeros;
  FANFOLD_RETURN_IF_ERROR(workshop_.Spread(runs.size(), [&](size_t i) {
    const auto at = [&](const kernels::Buffer& whole) {
      return whole == nullptr ? zeros : Bytes{whole}.Part(runs[i].offset, 0).data;
    };
    const kernels::Tensor& gradient = mean.items[runs[i].item].tensor;
    std::vector<Arithmetic::Change> state;
    for (const auto& [before, after] : changes[runs[i].item])
      state.push_back({at(before), at(after)});
    if (adam && IsFloat(gradient.dtype)) state.push_back({adam_step.data});
    return workshop_.arithmetic.Update(
        IsFloat(gradient.dtype) ? mean.optimizer : kernels::Node{"assign_sub"}, gradient.dtype,
        runs[i].count, at(gradient.data), state);
  }));

  Outcome outcome{.step = mean.key + 1};
  FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor step, Count(pool, static_cast<int64_t>(outcome.step)));
  access.Replace(kStepName, std::move(step));
  if (adam) {
    FANFOLD_ASSIGN_OR_RETURN(
        step, Count(pool, static_cast<int64_t>(adam_step.elements<uint64_t>()[0] + 1)));
    access.Replace(kAdamStepName, std::move(step));
  }
  FANFOLD_RETURN_IF_ERROR(access.AddWeightsTo(outcome));
  FANFOLD_RETURN_IF_ERROR(CheckWanted());
  FANFOLD_RETURN_IF_ERROR(access.Commit());
  return outcome;
}

bool Weights::Remove() const {
  Access access(*this, true);
  if (!access.EraseAll() || !access.Commit().ok()) return false;
  Persist();
  return true;
}

// A failure is logged, and the next checkpoint tries again.
void Weights::Persist() const {
  if (workshop_.parts.checkpointer != nullptr) workshop_.parts.checkpointer->Save().IgnoreError();
}

std::vector<ItemRun> CutIntoRuns(std::span<const Contribution::Item> items) {
  constexpr int64_t kRunElements = 1 << 18;
  std::vector<ItemRun> runs;
  for (size_t i = 0; i < items.size(); ++i) {
    const kernels::Tensor& tensor = items[i].tensor;
    for (int64_t first = 0; first < tensor.size(); first += kRunElements)
      runs.push_back(
          {i, first * ElementBytes(tensor.dtype), std::min(kRunElements, tensor.size() - first)});
  }
  return runs;
}

}  // namespace fanfold::server
