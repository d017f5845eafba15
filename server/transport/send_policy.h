// How much a worker may have on its way to and from the server, and in what pieces.

#ifndef FANFOLD_SERVER_TRANSPORT_SEND_POLICY_H_
#define FANFOLD_SERVER_TRANSPORT_SEND_POLICY_H_

#include "base/message_sizes.h"
#include "server/rounds/core/job_config.h"

namespace fanfold::server {

// The protocol's limits.
inline constexpr int64_t kMaxChunkBytes = base::kChunkBytes;
inline constexpr int kMaxOpenContributions = 1024;
inline constexpr int kMaxOpenPointToPoint = 16384;

// Up to this many bytes travel inside their contribution or result, since a copy of them costs less
// than another message.
inline constexpr int64_t kMaxInlineBytes = base::kSmallestChunked;

inline constexpr int64_t kMinWindowBytes = 2 << 20;

// How far a worker of a strict job may send ahead of the job, and how far behind it may read.
int64_t WindowBytes(const JobConfig& config, int64_t memory_limit);

// The most that the window of a worker's lanes may grow to.
int64_t MaxLaneWindowBytes(const JobConfig& config, int64_t memory_limit);

// SendPolicy in rounds.proto gives the meanings.
struct SendPolicy {
  int64_t chunk_bytes = 0;
  int64_t max_inline_bytes = kMaxInlineBytes;
  int max_open_contributions = kMaxOpenContributions;
  int64_t max_lead_bytes = 0;
  int pipe_slots = 0;
  int64_t min_pipe_bytes = 0, min_pipe_bytes_per_tensor = 0;
};

SendPolicy ChooseSendPolicy(const JobConfig& config, int64_t memory_limit);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_SEND_POLICY_H_
