#include "server/transport/streamed_source.h"

#include <algorithm>

#include "base/status.h"

namespace fanfold::server {

StreamedSource::StreamedSource(std::vector<base::TensorStripes> tensors, FlowControl flow)
    : total_bytes_(TotalBytes(tensors)), flow_(std::move(flow)), unplaced_(std::move(tensors)) {}

bool StreamedSource::is_open() const {
  const absl::MutexLock lock(&mutex_);
  return destination_ != nullptr;
}

void StreamedSource::Open(const Receiver& receiver) {
  {
    const absl::MutexLock lock(&mutex_);
    destination_ = receiver.destination;
    max_lead_bytes_ = receiver.max_lead_bytes;
  }
  if (total_bytes_ > 0) flow_.on_open();
}

bool StreamedSource::Admits(int64_t offset) {
  const absl::MutexLock lock(&mutex_);
  if (offset - taken_bytes_ < max_lead_bytes_) return true;
  awaits_room_ = true;
  return false;
}

absl::StatusOr<std::span<std::byte>> StreamedSource::Place(int64_t offset) {
  const absl::MutexLock lock(&mutex_);
  if (destination_ == nullptr) return std::span<std::byte>();
  while (placed_bytes_ <= offset) {
    const Slice stripe = unplaced_.Peek();
    FANFOLD_ASSIGN_OR_RETURN(Bytes memory, destination_(stripe));
    unplaced_.Take(stripe.length);
    stripes_.push_back(
        {std::exchange(placed_bytes_, placed_bytes_ + stripe.length), std::move(memory)});
  }
  const Stripe& stripe =
      *std::prev(std::ranges::upper_bound(stripes_, offset, {}, &Stripe::offset));
  return std::span(stripe.memory.data.get(), stripe.memory.size).subspan(offset - stripe.offset);
}

void StreamedSource::SetArrived(int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  arrived_bytes_ = bytes;
}

absl::Status StreamedSource::Receive(base::ReceivedChunk& chunk, bool keep_cached) {
  int64_t offset = total_bytes_ - owed_bytes();
  while (chunk.size() > 0) {
    FANFOLD_ASSIGN_OR_RETURN(const std::span<std::byte> place, Place(offset));
    const size_t count = std::min(chunk.size(), place.size());
    chunk.Read(place.first(count), keep_cached ? 0 : total_bytes_);
    offset += count;
  }
  SetArrived(offset);
  return absl::OkStatus();
}

int64_t StreamedSource::ArrivedBytes(const Slice& next) const {
  const absl::MutexLock lock(&mutex_);
  return std::min(next.length, arrived_bytes_ - taken_bytes_);
}

Bytes StreamedSource::Take(const Slice& slice) {
  const absl::MutexLock lock(&mutex_);
  const Stripe& stripe = stripes_.front();
  Bytes bytes = stripe.memory.Subrange(taken_bytes_ - stripe.offset, slice.length);
  if (slice.ends_stripe) stripes_.pop_front();
  taken_bytes_ += slice.length;
  return bytes;
}

void StreamedSource::Release(const Slice& slice) {
  flow_.on_release(slice.length);
  if (awaits_room_.exchange(false)) flow_.on_room();
}

int64_t StreamedSource::owed_bytes() const {
  const absl::MutexLock lock(&mutex_);
  return total_bytes_ - arrived_bytes_;
}

}  // namespace fanfold::server
