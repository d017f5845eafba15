#include "client/cpp/transport/download.h"

#include <algorithm>
#include <utility>

#include "client/cpp/fail.h"

namespace fanfold::internal {

Download::~Download() {
  if (group_) group_->CancelReceive(lane_tag_);
}

void Download::Expect(std::span<std::byte> place, std::function<void()> on_filled) {
  if (place.empty()) return;
  total_bytes_ += place.size();
  places_.push_back({total_bytes_, place, std::move(on_filled)});
}

void Download::Receive(base::ReceivedChunk& chunk) {
  if (on_lanes() || chunk.size() > missing_bytes()) FailMalformed("bytes that do not fit a shape");
  while (chunk.size() > 0) {
    const std::span<std::byte> memory = MemoryAt(arrived_bytes_);
    const size_t count = std::min(memory.size(), chunk.size());
    // Bytes that `on_filled` is about to read should stay in the caches.
    chunk.Read(memory.first(count), places_[filled_places_].on_filled ? 0 : total_bytes_);
    MarkArrived(arrived_bytes_ + count);
  }
}

void Download::ReceiveFrom(std::shared_ptr<lanes::LaneGroup> group, uint64_t lane_tag,
                           std::function<void(int64_t)> on_progress) {
  lanes::Receiver receiver{
      .place = [this](int64_t offset) { return MemoryAt(offset); },
      .on_arrived = [this](int64_t bytes) { MarkArrived(bytes); },
      // The count is never an error, since `place` gives none.
      .on_progress = [on_progress = std::move(on_progress)](
                         const absl::StatusOr<int64_t>& bytes) { on_progress(*bytes); }};
  if (!group->Receive(lane_tag, static_cast<int64_t>(total_bytes_), std::move(receiver)).ok()) {
    FailMalformed("a lane_tag that is not above the last");
  }
  group_ = std::move(group);
  lane_tag_ = lane_tag;
  group_->Flush();
}

std::span<std::byte> Download::MemoryAt(size_t offset) const {
  const Place& place = *std::ranges::upper_bound(places_, offset, {}, &Place::end);
  return place.bytes.last(place.end - offset);
}

void Download::MarkArrived(size_t bytes) {
  for (; filled_places_ < places_.size() && places_[filled_places_].end <= bytes;
       ++filled_places_) {
    if (const auto& on_filled = places_[filled_places_].on_filled) on_filled();
  }
  arrived_bytes_ = bytes;
}

}  // namespace fanfold::internal
