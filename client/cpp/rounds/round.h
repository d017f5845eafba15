// One call of a Job: its tensors, where their results go, and how their bytes travel.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_ROUND_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_ROUND_H_

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/compression/format.h"
#include "client/cpp/calls/call.h"
#include "client/cpp/memory/memory.h"
#include "client/cpp/rounds/held_weights.h"
#include "client/cpp/rounds/pipe_copier.h"
#include "fanfold/job.h"
#include "fanfold/v1/rounds.pb.h"

namespace fanfold::internal {

// The arguments of a Job's verb.
struct RoundRequest {
  // The contribution, without its tag, tensors and timeout.
  v1::Contribution header;
  std::vector<Tensors::Named> tensors = {};
  std::vector<Tensor> out = {};
  // Whether an all-reduce was given header.key().
  bool has_key = false;
  // As in ReduceOptions.
  std::string compress = {};
  std::optional<std::string> feedback = {};
  RoundTimeout timeout = {};
  // As in GatherOptions and SplitOptions.
  bool uneven = false;
  std::vector<int64_t> sizes = {}, out_sizes = {};
};

class PartedCall;

// The caller's thread makes a round, and from then on only the event loop's poller changes its
// fields. While a transfer is open on lanes, their threads read and write the items' elements.
struct Round {
  // What a round needs to know of its worker.
  struct Context {
    int rank;
    int world_size;
    bool elastic;
    // Whether any of the job's servers can map the client's regions.
    bool shares_memory;
    const v1::SendPolicy& pipe_policy;
    // Null if the job has no pipe.
    PipeCopier* pipe;
  };

  // How the elements reach the server, and the results come back.
  enum class Route {
    kStream,   // In the gRPC stream's messages, or on its lanes.
    kRegions,  // The server reads and writes whole tensors in shared regions.
    kPipe,     // Stripe by stripe, through ShmPipes.
  };

  struct SharedBytes {
    std::shared_ptr<Region> region;
    std::span<std::byte> bytes;
  };

  // One tensor of the round.
  struct Item {
    std::string name;
    // The tensor's index in the caller's list.
    size_t position = 0;
    Tensor input;
    // Empty if the results are the job's weights.
    Tensor output;
    // For Route::kRegions. Each is the tensor's own memory, or else a staging copy.
    SharedBytes shared_input, shared_output;

    // How the input is encoded. An all-reduce's result comes back in the same way.
    base::Compression compression = base::Compression::kNone;
    // The float32 error that earlier rounds left, and where this round's goes. Either may be empty.
    Tensor remainder, next_remainder;

    // The number of the part that the tensor belongs to.
    int part = 0;
  };

  // Checks the request, chooses a route, finds memory for the results, and stages the inputs. If
  // the round needs a probe, all but the checks wait for TakeAnswer. Both throw Error.
  Round(RoundRequest request, const Context& context, Memory& memory);
  void TakeAnswer(const Context& context, Memory& memory);

  bool point_to_point() const {
    return header.kind() == v1::Contribution::KIND_SEND ||
           header.kind() == v1::Contribution::KIND_RECV;
  }

  // The items whose `output` the results fill.
  const std::vector<Item>& outputs() const { return parted ? received : items; }
  std::vector<Item>& outputs() { return parted ? received : items; }

  // The entries of JoinResponse.features that the round needs, apart from ElasticState's.
  std::vector<std::string> NeededFeatures() const;

  bool compressed() const { return header.compression() != v1::COMPRESSION_NONE; }

  // What a round with Route::kPipe copies through the pipes.
  PipeCopier::Copies PipeCopies() const;

  v1::Contribution header;
  // Sorted by part, and then by name.
  std::vector<Item> items;
  // For a kind with parts, whose `items` have only inputs, and whose `received` only outputs.
  std::shared_ptr<PartedCall> parted;
  std::vector<Item> received;
  // For a round whose results are the job's weights: the caller's `out`.
  std::vector<Tensor> weights_out;
  // While header.probe(): the server's answer, once it has come.
  v1::RoundResult probe_answer;
  // False for the ranks of a broadcast other than its root, which send only shapes.
  bool has_elements = true;
  // How many rows of its input's size a result has: the world size for an all-gather.
  int result_rows = 1;
  size_t result_bytes = 0;
  Route route = Route::kStream;

  // RoundRequest::feedback, if the round is compressed, and is no minimum or maximum.
  std::optional<std::string> feedback;
  // For a compressed step: the weights that header.held_version() names, or null.
  std::shared_ptr<const HeldWeights> held_weights;
  // These two are from the RoundResult.
  std::optional<uint64_t> counted_tag;
  uint64_t weights_version = 0;

  std::shared_ptr<Call> call = std::make_shared<Call>();
  // When the server should give up on the round.
  Clock::time_point deadline = kNever;
  // As in RoundInfo.
  bool has_own_deadline = false;

  // For Route::kPipe: whether the copier has finished with the round, and whether it failed.
  bool copies_done = false;
  bool pipe_broke = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_ROUND_H_
