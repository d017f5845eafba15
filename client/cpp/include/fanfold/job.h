// Reduction across workers.
//
//   fanfold::Job job = client.Join("train", {.rank = rank, .world_size = 4});
//   job.AllReduce(grads, {.op = "mean", .out = {grads}});

#ifndef FANFOLD_JOB_H_
#define FANFOLD_JOB_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "fanfold/result.h"
#include "fanfold/tensor.h"

namespace fanfold {

namespace internal {
class FragmentMembers;
}  // namespace internal

// All of a job's workers must agree on world_size, min_workers and straggler_wait.
struct JobOptions {
  // A strict job needs one. In an elastic job the default is the lowest that is free, and naming a
  // taken one fences its former holder.
  std::optional<int> rank = {};
  int world_size = 0;

  // 0 makes the job strict: every rank is in every round, and rounds match by call order. Otherwise
  // it is elastic: a round closes once every connected rank and at least this many are in, or
  // `straggler_wait` after this many are in.
  int min_workers = 0;
  std::chrono::nanoseconds straggler_wait = {};

  // The time limit for joining, for each round, and for an elastic worker's attempts to reach a
  // lost server.
  std::chrono::nanoseconds timeout = std::chrono::seconds(300);

  // Gets each warning to the worker, such as that it is always too late to count. It runs as a
  // Future's callback does, before the call that caused the warning ends. By default warnings go to
  // stderr.
  std::function<void(const std::string&)> on_warning = {};

  // Elastic: each step is on the server's disk before it is answered.
  bool durable = false;
};

// NOLINTBEGIN(google-explicit-constructor)

// What a worker gives to a round: one tensor, or tensors of any dtypes with distinct names. Workers
// match them by name, and each gets its results in its own order.
struct Tensors {
  using Named = std::pair<std::string, Tensor>;

  Tensors(Tensor tensor) : items{{"", std::move(tensor)}} {}
  Tensors(std::vector<Named> named) : items(std::move(named)) {}
  Tensors(std::initializer_list<Named> named) : items(named) {}
  Tensors(const std::map<std::string, Tensor>& named) : items(named.begin(), named.end()) {}

  // The outputs of a program or of a round, under their names.
  Tensors(const Result& result);

  std::vector<Named> items;
};

// NOLINTEND(google-explicit-constructor)

// The time limit for one round, in place of JobOptions::timeout.
using RoundTimeout = std::optional<std::chrono::nanoseconds>;

// As the source of Job::Recv.
inline constexpr int kAnyRank = -1;

struct ReduceOptions {
  // "sum", "mean", "min", "max", "product", or the bitwise "and", "or" and "xor".
  std::string op = "sum";

  // A sum is that of weight times tensor, and a mean is that over the sum of weights.
  double weight = 1;

  // Names the round in an elastic job, which needs one. A strict job takes none.
  std::optional<uint64_t> key = {};

  // As in CallOptions. It may be the input itself.
  std::vector<Tensor> out = {};

  // "int8", "int4", "bfloat16" or "float16": how floats of 1,024 elements or more are encoded, in
  // both directions. Empty sends them as they are. All workers must give the same.
  std::string compress = {};

  // With `compress`, what encoding loses is added to the next call that has this key and the same
  // names, dtypes and shapes. That call is not sent until this one has ended, so give a key of its
  // own to each of the calls that run together. std::nullopt keeps nothing, and nor do
  // "min" and "max".
  std::optional<std::string> feedback = std::string();

  RoundTimeout timeout = {};
};

struct GatherOptions {
  // Whether the ranks' shapes may differ. The Result then has all of rank 0's tensors, then all of
  // rank 1's, and so on. Otherwise each result has a new first axis, which is the rank.
  bool uneven = false;
  std::vector<Tensor> out = {};
  RoundTimeout timeout = {};
};

// For the calls that cut each tensor into runs of rows, along its first axis.
struct SplitOptions {
  // The number of rows for each rank. By default they are equal.
  std::vector<int64_t> sizes = {};

  // For AllToAll: the number of rows from each rank. With `sizes` alone, the call first asks the
  // server what will come.
  std::vector<int64_t> out_sizes = {};
  std::vector<Tensor> out = {};
  RoundTimeout timeout = {};
};

// PyTorch's SGD and AdamW, as the ops apply_sgd and apply_adam define them.
struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  bool nesterov = false;
};
struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  std::string convention = "pytorch";
};
using Optimizer = std::variant<Sgd, Adam>;

struct InitOptions {
  // A named part of the model, with weights, a step and rounds of its own. Fragments are spread
  // over the client's targets.
  std::string fragment = {};
  RoundTimeout timeout = {};
};

struct LatestOptions {
  std::string fragment = {};

  // Where to write the weights, in the Result's order; Tensor() leaves one to the client.
  std::vector<Tensor> out = {};
  RoundTimeout timeout = {};
};

struct StepOptions {
  // The weight of this worker's deltas in the mean. With 0 they are not read.
  double weight = 1;

  // The weights that have the mean delta subtracted from them, with no optimizer, as BatchNorm's
  // statistics need. All workers must give the same names.
  std::vector<std::string> average = {};

  // As in ReduceOptions, for the deltas that are not in `average`, and for the change that comes
  // back. What encoding loses of a delta is added to the next one of that name. From the first such
  // step on, the job keeps a copy of the last weights, to add the change to.
  std::string compress = {};

  RoundTimeout timeout = {};

  // As in LatestOptions. `out` may overlap the deltas.
  std::string fragment = {};
  std::vector<Tensor> out = {};

  // Scales each worker's float deltas down, until those outside `average` have this L2 norm. All
  // workers must give the same.
  std::optional<double> clip_norm = {};

  // "mean", or the "median" of each element, which ignores any weight but 0. All workers must give
  // the same.
  std::string merge = "mean";
};

// One worker's membership of a job, from Client::Join. Any number of threads may use it, though in
// a strict job they must agree on the order of their calls. Every failure throws Error.
//
// Any failure ends a strict job for all of its ranks, which then join again. In an elastic job a
// call fails alone, and one that a lost server cut off is sent again when the server is back.
class Job {
 public:
  Job(Job&& other) noexcept = default;
  Job& operator=(Job&& other) noexcept;

  // Leaves, and cancels any unfinished rounds.
  ~Job();

  // An elastic worker that named no rank may have another after a lost connection.
  int rank() const;
  int world_size() const;

  // Random, and new whenever the job starts afresh on its first server.
  uint64_t epoch() const;

  // Result::contributors of the all-reduce or step that ended last.
  std::vector<int> contributors() const;

  Result AllReduce(Tensors tensors, ReduceOptions options = {});

  // Strict only. On ranks other than the root, Broadcast reads only names, dtypes and shapes. Each
  // result of AllGather has a new first axis, which is the rank.
  Result Broadcast(Tensors tensors, int root = 0, std::vector<Tensor> out = {},
                   RoundTimeout timeout = {});
  Result AllGather(Tensors tensors, std::vector<Tensor> out = {}, RoundTimeout timeout = {});
  void Barrier(RoundTimeout timeout = {});

  // Strict only. As AllReduce and AllGather at the root. The other ranks get no outputs, and their
  // `out` is not used. Only AllReduce can be compressed.
  Result Reduce(Tensors tensors, int root = 0, ReduceOptions options = {});
  Result Gather(Tensors tensors, int root = 0, GatherOptions options = {});

  // Strict only. What an uneven Gather gives its root, for every rank.
  Result UnevenAllGather(Tensors tensors, std::vector<Tensor> out = {}, RoundTimeout timeout = {});

  // Strict only. Rank r gets row r of the root's tensors, which undoes Gather, or with `sizes` a
  // run of rows. The other ranks give the root's names, dtypes and shapes, or no tensors at all.
  Result Scatter(Tensors tensors, int root = 0, SplitOptions options = {});

  // Strict only. This rank's run of rows of what AllReduce gives. The runs are equal, or of
  // `sizes`.
  Result ReduceScatter(Tensors tensors, ReduceOptions options = {},
                       std::vector<int64_t> sizes = {});

  // Strict only. Sends each rank a run of rows, and joins the runs that come, in rank order.
  Result AllToAll(Tensors tensors, SplitOptions options = {});

  // Strict only. A Recv takes the oldest Send from its source that has its tag, and both end
  // together. They need no other rank, and have no place in the order of the collectives. Recv
  // gives the tensors sorted by name, as its `out` must be.
  void Send(Tensors tensors, int to, uint64_t tag = 0, RoundTimeout timeout = {});
  Result Recv(int source, uint64_t tag = 0, std::vector<Tensor> out = {},
              RoundTimeout timeout = {});

  // Elastic only. Init sets the job's weights unless it has some, and returns their step. It warns
  // if the job's have other names, dtypes or shapes. Latest returns them, sorted by name, with
  // Result::step.
  uint64_t Init(Tensors weights, RoundTimeout timeout = {});
  Result Latest(RoundTimeout timeout = {});

  // These are templates so that `{}` still means a RoundTimeout.
  template <typename = void>
  uint64_t Init(Tensors weights, const InitOptions& options) {
    return InitFragment(std::move(weights), options);
  }
  template <typename = void>
  Result Latest(const LatestOptions& options) {
    return LatestOfFragment(options);
  }

  // Elastic only. Applies the optimizer to the mean of the deltas, once for each key, and returns
  // the new weights with the step key + 1. If the server has restarted from a checkpoint at another
  // step than `key`, it returns that step and its weights instead, with no contributors. Deltas
  // that are not finite are kInvalidArgument, and do not count.
  Result Step(Tensors deltas, uint64_t key, const Optimizer& update, double weight = 1);
  Result Step(Tensors deltas, uint64_t key, const Optimizer& update, const StepOptions& options);

  // As above, without waiting. Leave the tensors as they are until the future is done. Cancelling a
  // strict round ends the job, and a cancelled elastic contribution may still count.
  Future SubmitAllReduce(Tensors tensors, ReduceOptions options = {});
  Future SubmitBroadcast(Tensors tensors, int root = 0, std::vector<Tensor> out = {},
                         RoundTimeout timeout = {});
  Future SubmitAllGather(Tensors tensors, std::vector<Tensor> out = {}, RoundTimeout timeout = {});
  Future SubmitBarrier(RoundTimeout timeout = {});
  Future SubmitReduce(Tensors tensors, int root = 0, ReduceOptions options = {});
  Future SubmitGather(Tensors tensors, int root = 0, GatherOptions options = {});
  Future SubmitUnevenAllGather(Tensors tensors, std::vector<Tensor> out = {},
                               RoundTimeout timeout = {});
  Future SubmitScatter(Tensors tensors, int root = 0, SplitOptions options = {});
  Future SubmitReduceScatter(Tensors tensors, ReduceOptions options = {},
                             std::vector<int64_t> sizes = {});
  Future SubmitAllToAll(Tensors tensors, SplitOptions options = {});
  Future SubmitSend(Tensors tensors, int to, uint64_t tag = 0, RoundTimeout timeout = {});
  Future SubmitRecv(int source, uint64_t tag = 0, std::vector<Tensor> out = {},
                    RoundTimeout timeout = {});
  Future SubmitStep(Tensors deltas, uint64_t key, const Optimizer& update, double weight = 1);
  Future SubmitStep(Tensors deltas, uint64_t key, const Optimizer& update,
                    const StepOptions& options);

  // Waits for this worker's unfinished rounds, and leaves. It does not throw for a job that has
  // failed or that others have left.
  void Leave();

 private:
  friend class Client;
  explicit Job(std::shared_ptr<internal::FragmentMembers> members) : members_(std::move(members)) {}

  uint64_t InitFragment(Tensors weights, const InitOptions& options);
  Result LatestOfFragment(const LatestOptions& options);

  std::shared_ptr<internal::FragmentMembers> members_;
};

}  // namespace fanfold

#endif  // FANFOLD_JOB_H_
