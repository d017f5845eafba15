#include "client/cpp/transport/download.h"

#include <utility>

#include "client/cpp/fail.h"

namespace fanfold::internal {

Download::~Download() {
  if (group_) group_->CancelReceive(lane_tag_);
}

void Download::Expect(std::span<std::byte> place, std::function<void()> on_filled) {
  places_.Expect(place);
  if (on_filled && !place.empty()) {
    callbacks_.push_back({places_.total_bytes(), std::move(on_filled)});
  }
}

void Download::Receive(base::ReceivedChunk& chunk) {
  if (on_lanes() || !places_.Receive(chunk, /*keep_cached=*/!callbacks_.empty()).ok()) {
    FailMalformed("bytes that do not fit a shape");
  }
  MarkArrived(places_.total_bytes() - places_.missing_bytes());
}

void Download::ReceiveFrom(std::shared_ptr<lanes::LaneGroup> group, uint64_t lane_tag,
                           std::function<void(int64_t)> on_progress) {
  lanes::Receiver receiver{
      .place = [this](int64_t offset) { return places_.Place(offset); },
      .on_arrived = [this](int64_t bytes) { MarkArrived(bytes); },
      // The count is never an error, since `place` gives none.
      .on_progress = [on_progress = std::move(on_progress)](
                         const absl::StatusOr<int64_t>& bytes) { on_progress(*bytes); }};
  const auto size = static_cast<int64_t>(places_.total_bytes());
  if (!group->Receive(lane_tag, size, std::move(receiver)).ok()) {
    FailMalformed("a lane_tag that is not above the last");
  }
  group_ = std::move(group);
  lane_tag_ = lane_tag;
  group_->Flush();
}

void Download::MarkArrived(size_t bytes) {
  while (next_callback_ < callbacks_.size() && callbacks_[next_callback_].end <= bytes) {
    callbacks_[next_callback_++].on_filled();
  }
  arrived_bytes_ = bytes;
}

}  // namespace fanfold::internal
