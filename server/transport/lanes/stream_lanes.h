// The server's side of one stream's lanes: it offers them, opens them, and measures their link.

#ifndef FANFOLD_SERVER_TRANSPORT_LANES_STREAM_LANES_H_
#define FANFOLD_SERVER_TRANSPORT_LANES_STREAM_LANES_H_

#include <atomic>
#include <map>
#include <optional>
#include <vector>

#include "base/lanes/lane_group.h"
#include "server/transport/lanes/lane_server.h"
#include "server/transport/lanes/link_plan.h"

namespace fanfold::server {

// LaneOffer in lanes.proto gives the meanings.
struct LaneOffer {
  std::vector<std::string> tickets;
  int64_t min_transfer_bytes = 0, frame_bytes = 0, window_bytes = 0;
  std::chrono::microseconds keepalive{};
};

// Thread-safe. Close must be called in the end.
class StreamLanes {
 public:
  // A lane's thread calls these, with no lock held.
  struct Events {
    // There is a new offer to send, or a receipt that the stream's end may have waited for.
    std::function<void()> wake_writer;

    // The stream must end at once, with this status.
    std::function<void(const absl::Status&)> on_failed;

    // A frame of an upload has arrived.
    std::function<void()> on_read = [] {};
  };

  // The stream may have `max_window_bytes` in flight, and shares the threads with `peers` streams,
  // itself included. Its first offer is ready at once.
  static std::shared_ptr<StreamLanes> Create(LaneServer& server, StreamKind kind,
                                             int64_t max_window_bytes, int peers, Events events);

  bool has_offer() const;
  std::optional<LaneOffer> TakeOffer();

  // Starts to use the lane that has redeemed the ticket. Returns false if none has.
  bool Open(const std::string& ticket);

  // Makes the offer that the round trip alone calls for, so that a long link's lanes are open
  // before its first transfer. A lane must be open.
  void PlanAhead();

  // Whether a result of that size should go on the lanes.
  bool ShouldCarry(int64_t bytes) const;

  // Call it after a message with that lane_tag has been handled. The lanes go on to read the
  // transfer, or to discard it if the message was refused before the transfer was opened.
  void FinishAnnouncing(uint64_t lane_tag);

  lanes::LaneGroup& group() { return *group_; }
  int64_t window_bytes() const { return window_bytes_; }

  void Close();

 private:
  StreamLanes(LaneServer& server, StreamKind kind, int64_t max_window_bytes, int peers,
              Events events);

  void OnRedeemed(const std::string& ticket, std::shared_ptr<lanes::LaneSocket> socket);
  void OnFrame(Traffic direction, int64_t bytes);
  void OfferPlan() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  LaneServer& server_;
  const Events events_;
  const size_t first_thread_, peers_;
  std::weak_ptr<StreamLanes> self_;
  std::shared_ptr<lanes::LaneGroup> group_;
  std::atomic<int64_t> window_bytes_ = 0;

  mutable absl::Mutex mutex_;
  LinkPlan plan_ ABSL_GUARDED_BY(mutex_);
  std::optional<LaneOffer> offer_ ABSL_GUARDED_BY(mutex_);
  int tickets_issued_ ABSL_GUARDED_BY(mutex_) = 0;
  int lanes_opened_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;

  // The tickets of the lanes that are not open yet, each with its connection once it is redeemed.
  std::map<std::string, std::shared_ptr<lanes::LaneSocket>> unopened_ ABSL_GUARDED_BY(mutex_);

  // The measurement in progress.
  Clock::time_point sample_start_ ABSL_GUARDED_BY(mutex_), sample_end_ ABSL_GUARDED_BY(mutex_);
  int64_t sample_read_ ABSL_GUARDED_BY(mutex_) = 0, sample_written_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_LANES_STREAM_LANES_H_
