// One transaction on the resident tensors of one fragment of an elastic job.

#ifndef FANFOLD_SERVER_ROUNDS_WEIGHTS_WEIGHTS_ACCESS_H_
#define FANFOLD_SERVER_ROUNDS_WEIGHTS_WEIGHTS_ACCESS_H_

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/rounds/weights/names.h"
#include "server/rounds/weights/update.h"

namespace fanfold::server {

// The name prefixes of the state that the optimizer keeps for each weight, in its operands' order.
std::vector<std::string_view> StatePrefixes(const kernels::Node& optimizer);

// Those that a step keeps for this weight: none, if it is averaged.
std::vector<std::string_view> StatePrefixes(const Contribution& step, const NamedTensor& weight);

// The memory that a step takes for one weight, and that stays taken until the next step's end.
struct StepBytes {
  int64_t state = 0;       // The weight, its master copy and the optimizer's state.
  int64_t difference = 0;  // If it is encoded.
  int64_t sent = 0;        // A second name for the weight, which is a copy after a restore.
};
StepBytes BytesOfStep(const Contribution& step, const NamedTensor& weight);

// Claims all of the tensors under the prefix, and aborts unless it is committed. Names are relative
// to that prefix.
class WeightsAccess {
 public:
  // Waits for the store. `added` are names that may not exist yet.
  WeightsAccess(JobContext& context, const Key& prefix, bool writes,
                std::span<const std::string> added = {});
  WeightsAccess(const WeightsAccess&) = delete;
  ~WeightsAccess();

  absl::Status Commit();

  // Writes the fragment as it will be to the state directory, and then commits. Without
  // `must_be_durable`, a failure to write is only logged.
  absl::Status SaveAndCommit(bool must_be_durable);

  // Returns null if the name has no tensor. The tensor's bytes may be on the device.
  const kernels::Tensor* Find(std::string_view name) const;

  // Returns the tensor in host memory, or one with no data if the name has none.
  absl::StatusOr<kernels::Tensor> Read(std::string_view name, const kernels::Tensor& like) const;

  absl::StatusOr<uint64_t> Step() const;

  // The tensors' bytes may be on the device.
  std::map<std::string, NamedTensor> WeightsByName() const;

  // A hash of `salt` and the weights' versions in the store, which is never 0. It is that of the
  // new weights only after Commit.
  uint64_t WeightsVersion(uint64_t salt) const;

  // Adds the weights, sorted by name, as they are after the replacements made so far.
  absl::Status AddWeightsTo(RoundOutput& output) const;

  // Replaces the weight of one of the step's items, its master copy and its state with unwritten
  // memory, which is recycled from `deltas` where it can be.
  absl::StatusOr<WeightUpdate> RenewWeight(const Contribution& step, size_t item,
                                           MergedTensors& deltas);

  void Replace(std::string_view name, kernels::Tensor tensor);
  void EraseIfAny(std::string_view name);

  // These return whether there was any tensor to erase. Users' other tensors under the job's name
  // stay. EraseJob also erases the named fragments, and needs the prefix of the unnamed one.
  bool EraseFragment();
  bool EraseJob();

 private:
  Key KeyOf(std::string_view name) const;
  std::vector<std::string> WeightNames() const;  // Sorted.
  bool Has(std::string_view name, const kernels::Tensor& like) const;

  // Whether a job gave the name to a tensor of this fragment.
  bool IsOwn(const Key& key) const;
  bool EraseWhere(absl::FunctionRef<bool(const Key&)> wanted);

  // Replaces a tensor with unwritten memory for the dtype and shape of `like`, and returns that.
  using Renewer = absl::FunctionRef<absl::StatusOr<kernels::Tensor>(std::string_view name,
                                                                    const kernels::Tensor& like)>;
  absl::Status RenewMaster(const std::string& weight_name, Renewer renew, WeightUpdate& update);

  JobContext& context_;
  const Key& prefix_;
  Store::Transaction transaction_;
  bool committed_ = false;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_WEIGHTS_WEIGHTS_ACCESS_H_
