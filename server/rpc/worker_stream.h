// One worker's stream of the Rounds service, without the socket.

#ifndef FANFOLD_SERVER_RPC_WORKER_STREAM_H_
#define FANFOLD_SERVER_RPC_WORKER_STREAM_H_

#include <deque>
#include <functional>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "fanfold/v1/rounds.pb.h"
#include "server/rpc/outbox.h"

namespace fanfold::server {

// One thread calls Take, Leave, OnWritten and Abandon, and holds no lock that `wake` takes. The
// rest is for any thread. Abandon must be called in the end, since the job holds its members.
class WorkerStream final : public WorkerChannel, public std::enable_shared_from_this<WorkerStream> {
 public:
  // `wake` is called, on any thread, when there may be news or an ending.
  WorkerStream(Services& services, std::function<void()> wake)
      : services_(services), wake_(std::move(wake)) {}

  // A WorkerMessage. Fails if the stream must end at once.
  absl::Status Take(const grpc::ByteBuffer& frame, Clock::time_point now);
  void Leave();
  void Abandon(const absl::Status& why);

  bool has_news() const;

  // The next JobMessage. Call OnWritten once it has gone.
  grpc::ByteBuffer NextFrame();
  void OnWritten();

  // The final status, once there is no news left.
  std::optional<absl::Status> ending() const;

 private:
  // A result, a refusal or a chunk.
  struct OutgoingItem {
    uint64_t tag = 0;
    std::shared_ptr<const RoundOutput> output;
    RoundOutput::Delivery delivery = RoundOutput::Delivery::kWhole;
    absl::Status refusal;
    Bytes chunk;
  };

  void Welcome(int rank, uint64_t epoch) override;
  void Grant(int64_t credit_bytes) override;
  void Accept(uint64_t tag) override;
  void Answer(uint64_t tag, std::shared_ptr<const RoundOutput> output,
              RoundOutput::Delivery delivery) override;
  void Refuse(uint64_t tag, absl::Status why) override;
  void Warn(std::string warning) override;
  void SendChunk(uint64_t tag, Bytes bytes) override;
  void End(absl::Status status) override;
  void Flush() override { wake_(); }
  int64_t backlog() const override { return backlog_; }

  absl::Status Open(const v1::Contribution& contribution);
  void Queue(OutgoingItem parcel);
  void Unqueue(int64_t bytes);
  void WriteResult(const OutgoingItem& parcel, v1::RoundResult& out)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Bytes TakeChunk() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Services& services_;
  const std::function<void()> wake_;
  std::optional<Jobs::Membership> member_;
  JoinParams::JobConfig config_;
  MessageArena received_;
  std::atomic<int64_t> backlog_ = 0;
  std::atomic<bool> backlog_shrunk_ = false;

  mutable absl::Mutex mutex_;
  v1::JobMessage next_ ABSL_GUARDED_BY(mutex_);  // What has been said, apart from parcels.
  std::deque<OutgoingItem> parcels_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> ending_ ABSL_GUARDED_BY(mutex_);

  // The destinations of each open contribution, by tag.
  absl::flat_hash_map<uint64_t, std::vector<v1::SharedRange>> open_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_WORKER_STREAM_H_
