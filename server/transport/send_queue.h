// What is waiting to be written to one worker's gRPC stream, as plain structs.

#ifndef FANFOLD_SERVER_TRANSPORT_SEND_QUEUE_H_
#define FANFOLD_SERVER_TRANSPORT_SEND_QUEUE_H_

#include <atomic>
#include <deque>
#include <functional>
#include <optional>
#include <variant>

#include "absl/synchronization/mutex.h"
#include "server/rounds/core/slice_sink.h"
#include "server/rounds/core/worker_channel.h"
#include "server/transport/lanes/stream_lanes.h"

namespace fanfold::server {

// The job and the worker's sources and sinks add to the queue, and the stream's writer takes from
// it. Thread-safe.
class SendQueue final : public WorkerChannel {
 public:
  // A RoundResult.
  struct Result {
    enum class Delivery : uint8_t {
      kInline,   // The bytes are in `inline_bytes`.
      kChunked,  // The bytes follow in chunks.
      kInPlace,  // The bytes are in the worker's memory.
    };

    uint64_t tag = 0;
    std::shared_ptr<const RoundOutput> output;  // Null if the contribution was refused.
    Delivery delivery = Delivery::kInline;
    std::vector<std::string> inline_bytes;  // By tensor.
    absl::Status refusal;
    uint64_t lane_tag = 0;    // Unless 0, the bytes follow on lanes and not in chunks.
    int64_t piped_bytes = 0;  // Unless 0, they follow in the stream's result pipe.
  };

  struct Chunk {
    uint64_t tag = 0;
    Bytes bytes;
  };

  // The small fields of a JobMessage, which go with the next one, ahead of queued results.
  struct Notices {
    struct Joined {
      int rank;
      uint64_t epoch;
    };

    bool empty() const {
      return !joined && credit_bytes == 0 && send_credit_bytes == 0 && accepted.empty() &&
             warnings.empty();
    }

    std::optional<Joined> joined;
    int64_t credit_bytes = 0, send_credit_bytes = 0;
    std::vector<uint64_t> accepted;
    std::vector<std::string> warnings;
  };

  // Flush calls `wake_writer`, on any thread, if there is something to write or the stream has
  // ended.
  explicit SendQueue(std::function<void()> wake_writer) : wake_writer_(std::move(wake_writer)) {}

  // The lanes then count as part of the queue. Call it before the worker joins its job.
  void AttachLanes(std::shared_ptr<StreamLanes> lanes) { lanes_ = std::move(lanes); }

  void Welcome(int rank, uint64_t epoch) override;
  void Refuse(uint64_t tag, absl::Status why) override;
  void Warn(std::string warning) override;
  void End(absl::Status status) override;
  void Flush() override;
  int64_t unread_bytes() const override;

  // For sources and sinks. `queued_bytes` is the stream's part of unread_bytes.
  int64_t queued_bytes() const { return queued_bytes_; }
  void Grant(int64_t credit_bytes, bool for_sends);
  void Accept(uint64_t tag);
  void Push(Result result);
  void Push(Chunk chunk);

  // Changes the count of the bytes that wait for the result pipe, which are unread too.
  void CountPiped(int64_t bytes) { piped_bytes_ += bytes; }

  // For the writer. Results and chunks keep their order, so TakeResult and TakeChunk each give
  // nothing unless the next item is of their kind. A chunk has at most kMaxChunkBytes.
  bool empty() const;
  std::optional<Result> TakeResult();
  std::optional<Chunk> TakeChunk();
  Notices TakeNotices();

  // The stream's final status, once the job has ended it and all results have left.
  std::optional<absl::Status> ending() const;

  // Whether the writer has taken bytes from a queue so long that a sink may have had no room, since
  // the last call. The job should then be resumed.
  bool TakeRoomGained() { return room_gained_.exchange(false); }

  // Frees the queued results of a stream that has broken.
  void Clear();

 private:
  using OutgoingItem = std::variant<Result, Chunk>;

  bool IsEmpty() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return items_.empty() && notices_.empty();
  }
  Chunk JoinSmallChunks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CountTaken(int64_t bytes);

  const std::function<void()> wake_writer_;
  std::shared_ptr<StreamLanes> lanes_;  // Null if the worker has none.
  std::atomic<int64_t> queued_bytes_ = 0, piped_bytes_ = 0;
  std::atomic<bool> room_gained_ = false;

  mutable absl::Mutex mutex_;
  Notices notices_ ABSL_GUARDED_BY(mutex_);
  std::deque<OutgoingItem> items_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> ending_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_SEND_QUEUE_H_
