#include "server/transport/send_policy.h"

#include <algorithm>

namespace fanfold::server {
namespace {

// A worker's connections to several servers share its link unevenly, and each server goes at the
// pace of its slowest rank. An upload that runs ahead only takes bandwidth from the others, and all
// their results then have to be downloaded at the end. So each upload stays this close to its
// result.
constexpr int kMaxChunksAhead = 4;

// A pipe keeps a stripe in the processor's cache from the worker's copy to the reduction. A smaller
// round fits in the cache without a pipe. With more ranks, the pipes themselves no longer fit.
constexpr int kPipeSlots = 2;
constexpr int64_t kMinPipeBytes = 4 << 20;
constexpr int kMaxPipeRanks = 8;

}  // namespace

// With a larger window, gRPC's buffers outgrow the cache and malloc's free pages, and a round over
// loopback takes a sixth longer.
int64_t WindowBytes(const JobConfig& config, int64_t memory_limit) {
  return std::clamp(memory_limit / 4 / config.world_size, kMinWindowBytes, 2 * kMinWindowBytes);
}

int64_t MaxLaneWindowBytes(const JobConfig& config, int64_t memory_limit) {
  return memory_limit / 4 / config.world_size;
}

SendPolicy ChooseSendPolicy(const JobConfig& config, int64_t memory_limit) {
  SendPolicy policy;
  // Large chunks cost less CPU time, but no result can start before every server has had its first
  // chunk. So the first chunks of all servers together are about one of the largest.
  const int64_t steps = kMaxChunkBytes / base::kStripeStepBytes / config.server_count();
  policy.chunk_bytes = std::max<int64_t>(steps, 1) * base::kStripeStepBytes;
  if (config.server_count() > 1) {
    policy.max_lead_bytes = kMaxChunksAhead * policy.chunk_bytes;
  } else if (config.elastic()) {
    // Chunks are an elastic worker's only other way, so its pipes pay as long as they are cheap.
    const int64_t all_pipes = base::kStripeBytes * kPipeSlots * 2 * config.world_size;
    if (all_pipes <= memory_limit / 8) policy.pipe_slots = kPipeSlots;
    policy.min_pipe_bytes = base::kStripeBytes;
  } else if (config.world_size <= kMaxPipeRanks) {
    policy.pipe_slots = kPipeSlots;
    policy.min_pipe_bytes = kMinPipeBytes;
    // Each stripe costs a signal each way, and even the smallest tensor is a stripe.
    policy.min_pipe_bytes_per_tensor = base::kStripeBytes / 4;
  }
  return policy;
}

}  // namespace fanfold::server
