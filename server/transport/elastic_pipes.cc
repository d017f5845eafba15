#include "server/transport/elastic_pipes.h"

#include <cstring>

#include "base/status.h"
#include "server/transport/send_policy.h"

namespace fanfold::server {

class ElasticPipes::Sink final : public SliceSink {
 public:
  Sink(std::shared_ptr<ElasticPipes> pipes, uint64_t tag, std::shared_ptr<SliceSink> on_stream)
      : pipes_(std::move(pipes)), tag_(tag), on_stream_(std::move(on_stream)) {}

  bool in_place() const override { return false; }

  void Open(std::shared_ptr<const RoundOutput> output, int64_t bytes) override {
    if (bytes <= kMaxInlineBytes) return on_stream_->Open(std::move(output), bytes);
    output_ = std::move(output);
    outgoing_.bytes = bytes;
  }

  void Commit(size_t item, const Bytes& piece) override {
    if (output_ == nullptr) return on_stream_->Commit(item, piece);
    if (piece.size > 0) outgoing_.pieces.push_back(piece);
  }

  void Close() override {
    if (output_ == nullptr) return on_stream_->Close();
    pipes_->Send({tag_, std::move(output_), SendQueue::Result::Delivery::kChunked},
                 std::move(outgoing_));
  }

 private:
  const std::shared_ptr<ElasticPipes> pipes_;
  const uint64_t tag_;
  const std::shared_ptr<SliceSink> on_stream_;
  std::shared_ptr<const RoundOutput> output_;  // Null unless the result goes through the pipe.
  Outgoing outgoing_;
};

absl::Status ElasticPipes::Bind(std::shared_ptr<ShmPipe> pipe, std::shared_ptr<ShmPipe>& bound,
                                void (ElasticPipes::*on_signal)()) {
  if (bound == pipe) return absl::OkStatus();
  if (bound != nullptr || pipe == in_ || pipe == out_)
    return base::Invalid("a stream of an elastic job has one ring, and one other result_ring");
  bound = std::move(pipe);
  bound->Listen([weak = weak_from_this(), on_signal] {
    const std::shared_ptr<ElasticPipes> self = weak.lock();
    if (self == nullptr) return;
    (*self.*on_signal)();
    // The stream may have been waiting for the last slot, in order to end.
    self->queue_->Flush();
  });
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<SliceSource>> ElasticPipes::Expect(
    uint64_t tag, std::shared_ptr<ShmPipe> pipe, std::vector<base::TensorStripes> tensors) {
  FANFOLD_RETURN_IF_ERROR(Bind(std::move(pipe), in_, &ElasticPipes::ReadSlots));
  const auto upload = std::make_shared<Incoming>(Incoming{tag, {}, TotalBytes(tensors)});
  const auto accept = [self = shared_from_this(), upload] { self->Accept(*upload); };
  const auto source = std::make_shared<StreamedSource>(
      std::move(tensors), StreamedSource::FlowControl{.on_open = accept});
  upload->source = source;
  return source;
}

absl::StatusOr<std::shared_ptr<SliceSink>> ElasticPipes::MakeSink(
    uint64_t tag, std::shared_ptr<ShmPipe> pipe, std::shared_ptr<SliceSink> on_stream) {
  FANFOLD_RETURN_IF_ERROR(Bind(std::move(pipe), out_, &ElasticPipes::FillSlots));
  return std::make_shared<Sink>(shared_from_this(), tag, std::move(on_stream));
}

void ElasticPipes::Accept(Incoming upload) {
  {
    const absl::MutexLock lock(&in_mutex_);
    queue_->Accept(upload.tag);
    incoming_.push_back(std::move(upload));
  }
  FailIfCutOff(true, *in_);
}

void ElasticPipes::ReadSlots() {
  while (true) {
    absl::ReleasableMutexLock lock(&in_mutex_);
    if (incoming_.empty() || !in_->HasFilledSlot(0)) {
      const bool waiting = !incoming_.empty();
      lock.Release();
      return FailIfCutOff(waiting, *in_);
    }
    const Incoming upload = incoming_.front();
    const int64_t size = std::min(base::kStripeBytes, upload.bytes);
    if ((incoming_.front().bytes -= size) == 0) incoming_.pop_front();
    lock.Release();

    base::ContiguousChunk slot(std::span(in_->TakeSlot(), size));
    std::optional<absl::Status> received;
    if (const std::shared_ptr<StreamedSource> source = upload.source.lock())
      received = source->Receive(slot, /*keep_cached=*/true);
    in_->ReturnSlot();
    metrics_.CountBytes(Traffic::kSharedIn, size);
    if (const std::shared_ptr<Job> job = job_.lock(); job != nullptr && received)
      job->ReportUpload(member_, upload.tag, *received);
  }
}

void ElasticPipes::Send(SendQueue::Result result, Outgoing bytes) {
  {
    const absl::MutexLock lock(&out_mutex_);
    result.piped_bytes = bytes.bytes;
    queue_->CountPiped(bytes.bytes);
    queue_->Push(std::move(result));
    outgoing_.push_back(std::move(bytes));
  }
  FillSlots();
}

void ElasticPipes::FillSlots() {
  absl::ReleasableMutexLock lock(&out_mutex_);
  while (!outgoing_.empty() && out_->HasFilledSlot(0)) {
    Outgoing& result = outgoing_.front();
    std::span<std::byte> slot(out_->TakeSlot(), std::min(base::kStripeBytes, result.bytes));
    result.bytes -= std::ssize(slot);
    const int64_t sent = std::ssize(slot);
    while (!slot.empty()) {
      Bytes& piece = result.pieces.front();
      const int64_t size = std::min(piece.size, std::ssize(slot));
      std::memcpy(slot.data(), piece.data.get(), size);
      slot = slot.subspan(size);
      piece = piece.Subrange(size, piece.size - size);
      if (piece.size == 0) result.pieces.pop_front();
    }
    if (result.bytes == 0) outgoing_.pop_front();
    metrics_.CountBytes(Traffic::kSharedOut, sent);
    queue_->CountPiped(-sent);
    out_->ReturnSlot();
  }
  const bool waiting = !outgoing_.empty();
  lock.Release();
  FailIfCutOff(waiting, *out_);
}

void ElasticPipes::FailIfCutOff(bool waiting, const ShmPipe& pipe) const {
  if (waiting && pipe.IsExhausted())
    on_failed_(absl::UnavailableError("its shared memory was lost"));
}

void ElasticPipes::Close() {
  const absl::MutexLock lock(&out_mutex_);
  outgoing_.clear();
}

}  // namespace fanfold::server
