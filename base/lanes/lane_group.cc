#include "base/lanes/lane_group.h"

#include <algorithm>

#include "base/lanes/lane.h"

namespace fanfold::lanes {
namespace {

class SocketLaneGroup final : public LaneGroup {
 public:
  explicit SocketLaneGroup(Settings settings)
      : state_(std::make_shared<GroupState>(std::move(settings))) {}
  ~SocketLaneGroup() override { Close(); }

  void Add(std::shared_ptr<LaneSocket> socket) override {
    const absl::MutexLock lock(&mutex_);
    if (state_->ended) return;
    lanes_.emplace_back(std::make_shared<Lane>(state_, std::move(socket)))->Start();
  }

  int lane_count() const override {
    const absl::MutexLock lock(&mutex_);
    return static_cast<int>(lanes_.size());
  }

  int64_t frame_bytes() const override { return state_->outgoing.frame_bytes(); }
  void SetFrameBytes(int64_t bytes) override { state_->outgoing.SetFrameBytes(bytes); }

  uint64_t Send(int64_t bytes, Sender sender) override {
    return state_->outgoing.Open(bytes, std::move(sender));
  }

  void Append(uint64_t tag, Piece piece) override {
    state_->outgoing.Append(tag, std::move(piece));
  }

  absl::Status Receive(uint64_t tag, int64_t bytes, Receiver receiver) override {
    return state_->incoming.Open(tag, bytes, std::move(receiver));
  }

  absl::Status CheckTag(uint64_t tag) const override { return state_->incoming.CheckTag(tag); }

  // It wakes one writer for each frame, and those of the calling thread first: they need no system
  // call to wake, and find the bytes in their core's cache.
  void Flush() override {
    ++state_->flushes;
    int64_t frames = state_->outgoing.ready_frames();
    const absl::MutexLock lock(&mutex_);
    for (const std::shared_ptr<Lane>& lane : lanes_) lane->WakeReader();
    if (frames == 0 || lanes_.empty()) return;
    // The lanes take turns, so that TCP keeps the window of each open.
    std::rotate(lanes_.begin(), lanes_.begin() + 1, lanes_.end());
    for (const bool own_thread : {true, false}) {
      for (const std::shared_ptr<Lane>& lane : lanes_) {
        if (frames > 0 && lane->on_its_thread() == own_thread && lane->WakeWriter()) --frames;
      }
    }
  }

  // A cancellation may free a lane that waits for room, or the next transfer in order.
  void CancelSend(uint64_t tag) override {
    state_->outgoing.Cancel(tag);
    Flush();
  }

  void CancelReceive(uint64_t tag) override {
    state_->incoming.Cancel(tag);
    Flush();
  }

  int64_t open_sends() const override { return state_->outgoing.open_count(); }
  int64_t unwritten_bytes() const override { return state_->outgoing.unwritten_bytes(); }

  std::chrono::microseconds round_trip() const override {
    const absl::MutexLock lock(&mutex_);
    auto shortest = std::chrono::microseconds::max();
    for (const std::shared_ptr<Lane>& lane : lanes_)
      shortest = std::min(shortest, lane->round_trip());
    return lanes_.empty() ? std::chrono::microseconds(0) : shortest;
  }

  void Close() override {
    state_->ended = true;
    state_->outgoing.Close();
    state_->incoming.Close();
    const absl::MutexLock lock(&mutex_);
    for (const std::shared_ptr<Lane>& lane : std::exchange(lanes_, {})) lane->Close();
  }

 private:
  const std::shared_ptr<GroupState> state_;
  mutable absl::Mutex mutex_;
  std::vector<std::shared_ptr<Lane>> lanes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<LaneGroup> LaneGroup::Create(Settings settings) {
  return std::make_shared<SocketLaneGroup>(std::move(settings));
}

}  // namespace fanfold::lanes
