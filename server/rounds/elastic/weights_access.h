// One transaction on the resident tensors of an elastic job, and the names that they have.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_WEIGHTS_ACCESS_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_WEIGHTS_ACCESS_H_

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/rounds/elastic/update.h"

namespace fanfold::server {

// These names are in users' checkpoints. No prefix is longer than kVelocityPrefix.
inline constexpr std::string_view kStepName = "step";
inline constexpr std::string_view kWeightsPrefix = "weights/";
inline constexpr std::string_view kOptimizerPrefix = "optimizer/";
inline constexpr std::string_view kAdamStepName = "optimizer/adam_step";
inline constexpr std::string_view kMasterPrefix = "optimizer/master/";
inline constexpr std::string_view kSentPrefix = "optimizer/sent/";
inline constexpr std::string_view kVelocityPrefix = "optimizer/velocity/";
inline constexpr std::string_view kAdamMeanPrefix = "optimizer/adam_m/";
inline constexpr std::string_view kAdamSquarePrefix = "optimizer/adam_v/";

// The name prefixes of the state that the optimizer keeps for each weight, in its operands' order.
std::vector<std::string_view> StatePrefixes(const kernels::Node& optimizer);

// Those that a step keeps for the weight of this mean: none, if it is averaged.
std::vector<std::string_view> StatePrefixes(const Contribution& step, const NamedTensor& mean);

// Claims all of the job's tensors, and aborts unless it is committed. Names are relative to the
// job's prefix.
class WeightsAccess {
 public:
  // Waits for the store. `added` are names that may not exist yet.
  WeightsAccess(JobContext& context, const Key& prefix, bool writes,
                std::span<const std::string> added = {});
  WeightsAccess(const WeightsAccess&) = delete;
  ~WeightsAccess();

  absl::Status Commit();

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

  // How many bytes RenewWeight allocates.
  int64_t RenewedBytes(const Contribution& step, const NamedTensor& mean) const;

  // Replaces the weight that the mean is for, its master copy and its state with unwritten memory.
  absl::StatusOr<WeightUpdate> RenewWeight(const Contribution& step, const NamedTensor& mean);

  void Replace(std::string_view name, kernels::Tensor tensor);

  // Returns whether the job had any tensor. Users' other tensors under the job's name stay.
  bool EraseAll();

 private:
  Key KeyOf(std::string_view name) const;
  std::vector<std::string> WeightNames() const;  // Sorted.
  bool Has(std::string_view name, const kernels::Tensor& like) const;
  void EraseIfAny(std::string_view name);

  // Replaces a tensor with unwritten memory for the dtype and shape of `like`, and returns that.
  absl::StatusOr<kernels::Tensor> Renew(std::string_view name, const kernels::Tensor& like);
  absl::Status RenewMaster(const std::string& weight_name, WeightUpdate& update);

  JobContext& context_;
  const Key& prefix_;
  Store::Transaction transaction_;
  bool committed_ = false;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_WEIGHTS_ACCESS_H_
