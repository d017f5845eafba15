#include "server/transport/pipe_transport.h"

#include <cstring>
#include <deque>

namespace fanfold::server {
namespace {

bool StartsStripe(const Slice& slice) { return slice.offset % base::kStripeBytes == 0; }

class PipeSink final : public SliceSink {
 public:
  PipeSink(std::shared_ptr<ShmPipe> pipe, int64_t bytes, std::shared_ptr<SendQueue> queue,
           uint64_t tag, Metrics& metrics)
      : pipe_(std::move(pipe)),
        first_claimed_(pipe_->Claim(base::TensorStripes::CountAll(bytes))),
        queue_(std::move(queue)),
        tag_(tag),
        metrics_(metrics),
        unplaced_bytes_(bytes) {}

  bool in_place() const override { return false; }

  // More than a slot's worth would leave the cache while it waits.
  int64_t room_bytes() const override { return base::kStripeBytes - held_bytes_; }

  void Open(std::shared_ptr<const RoundOutput> output, int64_t /*bytes*/) override {
    output_ = std::move(output);
  }

  void Commit(size_t /*item*/, const Bytes& piece) override {
    if (piece.size > 0) held_.push_back(piece);
    held_bytes_ += piece.size;
  }

  void Drain() override {
    while (!held_.empty() && (!slot_.empty() || TakeSlot())) {
      Bytes& piece = held_.front();
      const int64_t size = std::min(piece.size, std::ssize(slot_));
      std::memcpy(slot_.data(), piece.data.get(), size);
      metrics_.CountBytes(Traffic::kSharedOut, size);
      held_bytes_ -= size;
      piece = piece.Subrange(size, piece.size - size);
      if (piece.size == 0) held_.pop_front();
      slot_ = slot_.subspan(size);
      if (slot_.empty()) pipe_->ReturnSlot();
    }
  }

  bool holds_pieces() const override { return !held_.empty(); }
  bool IsCutOff() const override { return holds_pieces() && pipe_->IsExhausted(); }

  void Close() override {
    using Result = SendQueue::Result;
    queue_->Push(Result{tag_, std::move(output_), Result::Delivery::kInPlace});
  }

 private:
  bool TakeSlot() {
    if (!pipe_->HasFilledSlot(first_claimed_)) return false;
    slot_ = std::span(pipe_->TakeSlot(), std::min(base::kStripeBytes, unplaced_bytes_));
    unplaced_bytes_ -= std::ssize(slot_);
    return true;
  }

  const std::shared_ptr<ShmPipe> pipe_;
  const int64_t first_claimed_;
  const std::shared_ptr<SendQueue> queue_;
  const uint64_t tag_;
  Metrics& metrics_;
  std::shared_ptr<const RoundOutput> output_;
  std::deque<Bytes> held_;
  int64_t held_bytes_ = 0;
  int64_t unplaced_bytes_;     // Those of the result that no slot has been taken for.
  std::span<std::byte> slot_;  // What is left to fill of the current slot.
};

}  // namespace

std::shared_ptr<SliceSink> MakePipeSink(std::shared_ptr<ShmPipe> pipe, int64_t bytes,
                                        std::function<void()> on_room,
                                        std::shared_ptr<SendQueue> queue, uint64_t tag,
                                        Metrics& metrics) {
  pipe->Listen(std::move(on_room));
  return std::make_shared<PipeSink>(std::move(pipe), bytes, std::move(queue), tag, metrics);
}

// A stripe arrives whole, so the rest of one that has been started is always there.
int64_t PipeTransport::ArrivedBytes(const Slice& next) const {
  return !StartsStripe(next) || pipe_->HasFilledSlot(first_claimed_) ? next.length : 0;
}

bool PipeTransport::IsCutOff(const Slice& next) const {
  return StartsStripe(next) && pipe_->IsExhausted();
}

Bytes PipeTransport::Take(const Slice& slice) {
  if (StartsStripe(slice)) slots_[slice.stripe % slots_.size()] = pipe_->TakeSlot();
  return {{pipe_, Locate(slice, slice.offset)}, slice.length};
}

void PipeTransport::Write(const Slice& slice, int64_t offset, const Bytes& bytes) {
  std::memcpy(Locate(slice, offset), bytes.data.get(), bytes.size);
}

void PipeTransport::Release(const Slice& slice) {
  metrics_.CountBytes(Traffic::kSharedIn, slice.length);
  if (slice.ends_stripe) pipe_->ReturnSlot();
}

std::byte* PipeTransport::Locate(const Slice& slice, int64_t offset) const {
  return slots_[slice.stripe % slots_.size()] + offset % base::kStripeBytes;
}

}  // namespace fanfold::server
