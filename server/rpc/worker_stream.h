// One worker's Rounds.Join call, without the socket: frames in, and frames out.

#ifndef FANFOLD_SERVER_RPC_WORKER_STREAM_H_
#define FANFOLD_SERVER_RPC_WORKER_STREAM_H_

#include <functional>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "fanfold/v1/rounds.pb.h"
#include "proto/wire/frame.h"
#include "server/rounds/jobs.h"
#include "server/rpc/codec/message_arena.h"
#include "server/security/tokens.h"
#include "server/transport/chunk_reader.h"
#include "server/transport/elastic_pipes.h"
#include "server/transport/lane_transport.h"
#include "server/transport/regions.h"
#include "server/transport/send_policy.h"

namespace fanfold::server {

// The parts of the server that the sessions of the Rounds service use.
struct RoundsServices {
  Jobs& jobs;
  kernels::BufferPool& pool;
  const Regions& regions;
  Metrics& metrics;
  LaneServer* lanes = nullptr;  // Null if the server offers none.
};

// One thread calls Take, Leave, OnWritten and Abandon, and holds no lock that an event takes. Any
// thread may call the rest. Abandon must be called in the end, to take the worker out of its job.
class WorkerStream {
 public:
  // Any thread may call the `events`. Their `wake_writer` is called whenever there may be a frame
  // to write or an ending.
  WorkerStream(RoundsServices& services, StreamLanes::Events events, Scope scope = {})
      : services_(services),
        scope_(std::move(scope)),
        events_(std::move(events)),
        queue_(std::make_shared<SendQueue>(events_.wake_writer)) {}

  // Takes a WorkerMessage. Fails if the stream must end at once.
  absl::Status Take(const grpc::ByteBuffer& frame, Clock::time_point now);
  void Leave();
  void Abandon(const absl::Status& why);

  bool has_frame() const { return !queue_->empty() || (lanes_ != nullptr && lanes_->has_offer()); }

  // The next JobMessage. Call OnWritten once it has been written.
  grpc::ByteBuffer NextFrame();
  void OnWritten();

  // The final status, once there is no frame left.
  std::optional<absl::Status> ending() const { return queue_->ending(); }

 private:
  absl::Status Join(const JoinParams& params, bool wants_lanes);
  absl::Status OpenTag(const v1::Contribution& contribution);

  RoundsServices& services_;
  const Scope scope_;
  const StreamLanes::Events events_;
  const std::shared_ptr<SendQueue> queue_;
  std::shared_ptr<StreamLanes> lanes_;  // Set by the first Take, if at all.

  // Only the thread that calls Take uses these.
  std::optional<Jobs::Membership> member_;
  std::unique_ptr<ChunkReader> chunks_;
  std::unique_ptr<LaneTransport> lane_transport_;
  std::shared_ptr<ElasticPipes> pipes_;
  MessageArena received_;

  absl::Mutex mutex_;
  v1::JobMessage next_ ABSL_GUARDED_BY(mutex_);  // Reused, so that a frame allocates little.

  // The first JobMessage carries these two.
  SendPolicy policy_ ABSL_GUARDED_BY(mutex_);
  int64_t first_credit_ ABSL_GUARDED_BY(mutex_) = 0;

  // The contributions whose results have not been written, by tag.
  struct OpenContribution {
    bool point_to_point = false;
    std::vector<v1::SharedRange> destinations;
  };
  absl::flat_hash_map<uint64_t, OpenContribution> open_ ABSL_GUARDED_BY(mutex_);
  int open_point_to_point_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_WORKER_STREAM_H_
