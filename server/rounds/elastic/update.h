// The arithmetic of one step: from the weights, the optimizer's state and the mean delta to the new
// weights and state.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_UPDATE_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_UPDATE_H_

#include <span>
#include <string>
#include <vector>

#include "server/rounds/core/job_context.h"

namespace fanfold::server {

// What a step does to one weight. All tensors have the weight's shape, and lie in host memory.
struct WeightUpdate {
  struct Change {
    std::string resident_name;
    kernels::Tensor before;  // It has no data if the step is the first to make it.
    kernels::Tensor after;
  };

  kernels::Tensor mean;

  // Whether the mean is subtracted as it is, with no optimizer.
  bool averaged = false;

  Change weight;

  // The master copy, in the dtype that the weight computes in. A step leaves one if it cannot give
  // the weight its exact result, because the weight has 16 bits or the step is compressed.
  //
  // An element of `before` is used only if the weight's is still what the last step left, so
  // whatever else has written the weight since then prevails. What the last step left is in `sent`
  // if that has data, and is otherwise the master, rounded.
  Change master;
  kernels::Tensor sent;

  // It has the weight's layout. If it is encoded, the weight moves by its values, and not all the
  // way to the master. Otherwise it has no data.
  NamedTensor difference;

  // The optimizer's state, in the order of its operands. `after` has the dtype that the weight
  // computes in, and `before` may be any float.
  std::vector<Change> state;
};

// Fills every `after` and encoded difference. `adam_step` counts the earlier steps of apply_adam,
// and has no data if there were none. Fails, naming the tensor, if any result is not finite, except
// where a weight was infinite already and stays so, as the entries of an attention mask do.
absl::Status ComputeUpdates(std::span<const WeightUpdate> updates, const kernels::Node& optimizer,
                            const kernels::Tensor& adam_step, JobContext& context);

inline bool IsAdam(const kernels::Node& optimizer) { return optimizer.op == "apply_adam"; }

// A run of elements of one of several tensors, few enough to stay in a core's cache.
struct ItemRun {
  size_t item;
  int64_t first, count;
};

// Cuts a tensor into runs, which are whole pages if it is encoded.
void AppendRuns(size_t item, const NamedTensor& tensor, std::vector<ItemRun>& runs);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_UPDATE_H_
