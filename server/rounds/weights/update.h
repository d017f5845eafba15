// The arithmetic of one step: from the weights, the optimizer's state and the mean delta to the new
// weights and state.

#ifndef FANFOLD_SERVER_ROUNDS_WEIGHTS_UPDATE_H_
#define FANFOLD_SERVER_ROUNDS_WEIGHTS_UPDATE_H_

#include <span>
#include <string>
#include <vector>

#include "server/rounds/core/job_context.h"

namespace fanfold::server {

// A run of elements of one of several tensors, few enough to stay in a core's cache.
struct ItemRun {
  size_t item;
  int64_t first, count;
};

// The contributions of a round that has closed, merged a run at a time so that the whole result
// need not exist.
class MergedTensors {
 public:
  virtual ~MergedTensors() = default;

  // Runs that cover all of the tensors. In a compressed round they are whole pages.
  virtual std::vector<ItemRun> Runs() const = 0;

  // Writes a run's elements as `dtype`. Several threads may call it at once.
  virtual absl::Status Merge(const ItemRun& run, DType dtype, const kernels::Buffer& out) const = 0;

  // Gives away memory that holds one contribution's tensor `item` and has the size of `like`, or
  // returns null. A run's part of it may be written once that run has been merged.
  virtual kernels::Buffer Recycle(size_t item, const kernels::Tensor& like) = 0;
};

// What a step does to one weight. All tensors have the weight's shape, and lie in host memory.
struct WeightUpdate {
  struct Change {
    std::string resident_name;
    kernels::Tensor before;  // It has no data if the step is the first to make it.
    kernels::Tensor after;
  };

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

// Fills every `after` and encoded difference. `deltas` has a tensor for each update, and
// `adam_step` counts the earlier steps of apply_adam, and has no data if there were none. Fails,
// naming the tensor, if any result is not finite, except where a weight was infinite already and
// stays so, as the entries of an attention mask do.
absl::Status ComputeUpdates(std::span<const WeightUpdate> updates, const MergedTensors& deltas,
                            const kernels::Node& optimizer, const kernels::Tensor& adam_step,
                            JobContext& context);

inline bool IsAdam(const kernels::Node& optimizer) { return optimizer.op == "apply_adam"; }

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_WEIGHTS_UPDATE_H_
