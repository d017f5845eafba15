// From a Contribution message to a Contribution, with a source and a sink for the way that its
// bytes travel. This is the one place that chooses among the transports.

#ifndef FANFOLD_SERVER_RPC_CODEC_CONTRIBUTION_CODEC_H_
#define FANFOLD_SERVER_RPC_CODEC_CONTRIBUTION_CODEC_H_

#include "fanfold/v1/rounds.pb.h"
#include "server/metrics/metrics.h"
#include "server/rounds/core/job_config.h"
#include "server/transport/chunk_reader.h"
#include "server/transport/lane_transport.h"
#include "server/transport/regions.h"

namespace fanfold::server {

// The worker that sent a contribution, and what its transports are made from.
struct ContributionSender {
  const JobConfig& config;
  int rank;
  const std::shared_ptr<SendQueue>& queue;
  ChunkReader& chunks;
  LaneTransport* lanes;  // Null if the worker has none.
  kernels::BufferPool& pool;
  const Regions& regions;
  Metrics& metrics;
};

// Takes memory for the tensors that lie in the message. The timeout counts from `now`.
absl::StatusOr<Contribution> DecodeContribution(const v1::Contribution& given,
                                                const ContributionSender& sender,
                                                Clock::time_point now);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_CONTRIBUTION_CODEC_H_
