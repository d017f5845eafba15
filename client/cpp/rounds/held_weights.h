// A worker's private copy of its job's weights, to which a compressed step's differences are added.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_HELD_WEIGHTS_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_HELD_WEIGHTS_H_

#include <cstdint>
#include <string>
#include <unordered_map>

#include "client/cpp/memory/memory.h"
#include "fanfold/result.h"

namespace fanfold::internal {

// Immutable, so a step that fails halfway leaves the copy as it was.
class HeldWeights {
 public:
  // No weights, with the version 0.
  HeldWeights() = default;

  // Copies the result of a step or of Latest, which its caller is free to change.
  HeldWeights(const Result& result, uint64_t version, Memory& memory) : version_(version) {
    for (size_t i = 0; i < result.outputs.size(); ++i) {
      const Tensor& weight = result.outputs[i];
      if (!IsFloat(weight.dtype())) continue;
      weights_.emplace(result.names.empty() ? "" : result.names[i], memory.Copy(weight));
    }
  }

  // RoundResult.weights_version.
  uint64_t version() const { return version_; }

  // The float weight of that name, or null.
  const Tensor* Find(const std::string& name) const {
    const auto found = weights_.find(name);
    return found == weights_.end() ? nullptr : &found->second;
  }

 private:
  uint64_t version_ = 0;
  std::unordered_map<std::string, Tensor> weights_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_HELD_WEIGHTS_H_
