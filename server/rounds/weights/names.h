// The names of the resident tensors that elastic jobs keep. They are in users' checkpoints.

#ifndef FANFOLD_SERVER_ROUNDS_WEIGHTS_NAMES_H_
#define FANFOLD_SERVER_ROUNDS_WEIGHTS_NAMES_H_

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/fragments.h"
#include "server/store/store.h"

namespace fanfold::server {

using base::kFragmentsPrefix, base::kPositionName, base::kStepName, base::kWeightsPrefix;

// These follow a fragment's prefix. None that a weight's name follows is longer than
// kVelocityPrefix.
inline constexpr std::string_view kOptimizerPrefix = "optimizer/";
inline constexpr std::string_view kAdamStepName = "optimizer/adam_step";
inline constexpr std::string_view kMasterPrefix = "optimizer/master/";
inline constexpr std::string_view kSentPrefix = "optimizer/sent/";
inline constexpr std::string_view kVelocityPrefix = "optimizer/velocity/";
inline constexpr std::string_view kAdamMeanPrefix = "optimizer/adam_m/";
inline constexpr std::string_view kAdamSquarePrefix = "optimizer/adam_v/";

// After a durable step: an int64 row of rank, worker id and tag for each contribution that counted.
inline constexpr std::string_view kLastRoundName = "optimizer/last_round";

inline Key FragmentPrefix(const Key& job, std::string_view fragment) {
  return {job.name_space, base::NamePrefix(job.name, fragment)};
}

struct JobTensorName {
  std::string job, fragment;
  std::string rest;  // What follows the fragment's prefix.
};

// Returns nothing for a name that no job would give to a tensor.
std::optional<JobTensorName> ParseJobTensorName(std::string_view resident_name);

// The step of each fragment that has weights, by job and then by fragment.
std::map<std::string, std::map<std::string, uint64_t>> FindSteps(const Store& store,
                                                                 const std::string& name_space);

// For messages: `fragment "a"`, or `the unnamed fragment`.
std::string NameFragment(std::string_view fragment);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_WEIGHTS_NAMES_H_
