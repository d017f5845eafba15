// The all-reduce workload: ranks of a strict job that sum float32 buffers in place.

#ifndef FANFOLD_CLIENT_LOAD_ALL_REDUCE_H_
#define FANFOLD_CLIENT_LOAD_ALL_REDUCE_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/compression/format.h"
#include "client/load/measure.h"

namespace fanfold::load {

inline constexpr char kAllReduceWorkload[] = "allreduce";

struct AllReduceSpec {
  int64_t bytes = int64_t{1} << 20;
  int world_size = 4;
  // The one rank that this process runs. By default it runs all of them.
  std::optional<int> rank;
  std::string job;
  // How many rounds to time, in place of a level's duration.
  std::optional<int64_t> rounds;
  bool shared_buffers = false;
  base::Compression compression = base::Compression::kNone;
};

// Runs a rank on each client, on a thread of its own, with level.concurrency rounds in flight. The
// latencies are those of the first rank, and the errors those of all.
Measurement MeasureAllReduce(std::span<Client> clients, const AllReduceSpec& spec,
                             const LoadLevel& level);

}  // namespace fanfold::load

#endif  // FANFOLD_CLIENT_LOAD_ALL_REDUCE_H_
