#include "server/transport/stream_sink.h"

#include "server/transport/send_policy.h"

namespace fanfold::server {
namespace {

class StreamSink final : public SliceSink {
 public:
  StreamSink(std::shared_ptr<SendQueue> queue, uint64_t tag, int64_t window_bytes)
      : queue_(std::move(queue)), tag_(tag), window_bytes_(window_bytes) {}

  bool in_place() const override { return false; }
  int64_t room_bytes() const override { return window_bytes_ - queue_->queued_bytes(); }

  void Open(std::shared_ptr<const RoundOutput> output, int64_t bytes) override {
    using Result = SendQueue::Result;
    if (bytes <= kMaxInlineBytes) {
      std::vector<std::string> tensors(output->items.size());
      inline_result_ =
          Result{tag_, std::move(output), Result::Delivery::kInline, std::move(tensors)};
    } else {
      queue_->Push(Result{tag_, std::move(output), Result::Delivery::kChunked});
    }
  }

  void Commit(size_t item, const Bytes& piece) override {
    if (piece.size == 0) return;
    if (inline_result_) {
      inline_result_->inline_bytes[item].append(reinterpret_cast<const char*>(piece.data.get()),
                                                piece.size);
    } else {
      queue_->Push(SendQueue::Chunk{tag_, piece});
    }
  }

  void Close() override {
    if (inline_result_) queue_->Push(*std::exchange(inline_result_, std::nullopt));
  }

 private:
  const std::shared_ptr<SendQueue> queue_;
  const uint64_t tag_;
  const int64_t window_bytes_;
  std::optional<SendQueue::Result> inline_result_;
};

}  // namespace

std::shared_ptr<SliceSink> MakeStreamSink(std::shared_ptr<SendQueue> queue, uint64_t tag,
                                          int64_t window_bytes) {
  return std::make_shared<StreamSink>(std::move(queue), tag, window_bytes);
}

}  // namespace fanfold::server
