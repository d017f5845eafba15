// One call of a Job: what it gives, where its results go, and where both lie in shared memory.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_ROUND_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_ROUND_H_

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/cpp/calls/call.h"
#include "client/cpp/memory/memory.h"
#include "fanfold/job.h"
#include "fanfold/v1/rounds.pb.h"

namespace fanfold::internal {

// What a Job's verb was given.
struct RoundRequest {
  // All of the contribution but its tag, tensors and timeout.
  v1::Contribution header;
  std::vector<Tensors::Named> tensors = {};
  std::vector<Tensor> out = {};
  // Whether an all-reduce was given header.key().
  bool has_key = false;
};

// The caller's thread makes a round, and from then on only the poller touches it.
struct Round {
  // What a round needs to know of its worker.
  struct Worker {
    int rank;
    int world_size;
    bool elastic;
    bool shares_memory;
  };

  // Bytes of a shared region.
  struct Slot {
    std::shared_ptr<Region> region;
    std::span<std::byte> bytes;
  };

  struct Item {
    std::string name;
    // In the caller's order.
    size_t position = 0;
    Tensor input;
    // None where the results are the job's weights.
    Tensor output;
    // Set if the round is `shared`. Each is the tensor's own memory, or else staging.
    Slot shared_input, shared_output;
  };

  // Checks the request, finds memory for its results, and stages its inputs. Throws Error.
  Round(RoundRequest request, const Worker& worker, Memory& memory);

  v1::Contribution header;
  // Sorted by name.
  std::vector<Item> items;
  // False for a broadcast's other ranks.
  bool has_elements = true;
  // The size of an output over that of its input.
  int copies = 1;
  size_t result_bytes = 0;
  bool shared = false;

  std::shared_ptr<Call> call = std::make_shared<Call>();
  // When the server should give up. The call's own deadline is later.
  Clock::time_point deadline = kNever;
  // Strict: how many servers have yet to answer.
  size_t open_parts = 0;
  // Elastic: why the link that last carried it was lost, if one was.
  std::string last_loss;
  // It can no longer succeed.
  bool doomed = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_ROUND_H_
