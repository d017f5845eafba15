// Gives a contribution a source and a sink for the way that its bytes travel. This is the one place
// that chooses among the transports.

#ifndef FANFOLD_SERVER_RPC_CODEC_TRANSPORT_CODEC_H_
#define FANFOLD_SERVER_RPC_CODEC_TRANSPORT_CODEC_H_

#include "fanfold/v1/rounds.pb.h"
#include "server/metrics/metrics.h"
#include "server/rounds/collectives/collective.h"
#include "server/rounds/core/job.h"
#include "server/transport/chunk_reader.h"
#include "server/transport/elastic_pipes.h"
#include "server/transport/lane_transport.h"
#include "server/transport/regions.h"

namespace fanfold::server {

// The worker that sent a contribution, and what its transports are made from.
struct ContributionSender {
  Job& job;
  int rank;
  const std::shared_ptr<SendQueue>& queue;
  ChunkReader& chunks;
  LaneTransport* lanes;  // Null if the worker has none.
  ElasticPipes* pipes;   // Null in a strict job.
  kernels::BufferPool& pool;
  const Regions& regions;
  Metrics& metrics;
};

// `out` has been decoded from `given`, and validated. `collective` is null for the kinds that only
// elastic jobs have.
absl::Status AttachTransports(const v1::Contribution& given, const Collective* collective,
                              const ContributionSender& sender, Contribution& out);

// Puts `what` and the tensor's name before an error's message.
absl::Status NameTensor(const absl::Status& status, std::string_view what, const std::string& name);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_TRANSPORT_CODEC_H_
