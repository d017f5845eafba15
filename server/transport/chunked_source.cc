#include "server/transport/chunked_source.h"

#include <algorithm>

#include "base/status.h"

namespace fanfold::server {

ChunkedSource::ChunkedSource(std::vector<base::TensorStripes> tensors, FlowControl flow)
    : total_bytes_(TotalBytes(tensors)), flow_(std::move(flow)), unstarted_(std::move(tensors)) {}

bool ChunkedSource::is_open() const {
  const absl::MutexLock lock(&mutex_);
  return open_;
}

void ChunkedSource::Open(const Receiver& receiver) {
  {
    const absl::MutexLock lock(&mutex_);
    destination_ = receiver.destination;
    open_ = true;
  }
  if (total_bytes_ > 0) flow_.on_open();
}

absl::Status ChunkedSource::Receive(base::ReceivedChunk& chunk) {
  const auto size = static_cast<int64_t>(chunk.size());
  while (chunk.size() > 0) {
    if (unfilled_.size == 0) {
      const Slice stripe = unstarted_.Peek();
      FANFOLD_ASSIGN_OR_RETURN(unfilled_, destination_(stripe));
      unstarted_.Take(stripe.length);
      const absl::MutexLock lock(&mutex_);
      destinations_.push_back(unfilled_);
    }
    const int64_t count = std::min(static_cast<int64_t>(chunk.size()), unfilled_.size);
    chunk.Read({unfilled_.data.get(), static_cast<size_t>(count)}, total_bytes_);
    const int64_t rest = unfilled_.size - count;
    unfilled_ = rest > 0 ? unfilled_.Subrange(count, rest) : Bytes();
  }
  const absl::MutexLock lock(&mutex_);
  received_bytes_ += size;
  return absl::OkStatus();
}

int64_t ChunkedSource::ArrivedBytes(const Slice& next) const {
  const absl::MutexLock lock(&mutex_);
  return std::min(next.length, received_bytes_ - taken_bytes_);
}

Bytes ChunkedSource::Take(const Slice& slice) {
  const absl::MutexLock lock(&mutex_);
  Bytes& stripe = destinations_.front();
  Bytes bytes = stripe.Subrange(0, slice.length);
  stripe = stripe.Subrange(slice.length, stripe.size - slice.length);
  if (slice.ends_stripe) destinations_.pop_front();
  taken_bytes_ += slice.length;
  return bytes;
}

int64_t ChunkedSource::owed_bytes() const {
  const absl::MutexLock lock(&mutex_);
  return total_bytes_ - received_bytes_;
}

}  // namespace fanfold::server
