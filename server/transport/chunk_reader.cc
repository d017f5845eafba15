#include "server/transport/chunk_reader.h"

#include <deque>
#include <map>

#include "base/status.h"
#include "server/transport/streamed_source.h"

namespace fanfold::server {
namespace {

class CreditReader final : public ChunkReader {
 public:
  CreditReader(std::shared_ptr<SendQueue> queue, int64_t window_bytes)
      : queue_(std::move(queue)),
        window_bytes_(window_bytes),
        collectives_(window_bytes),
        sends_(window_bytes) {}

  std::shared_ptr<SliceSource> Expect(uint64_t tag, bool is_send,
                                      std::vector<base::TensorStripes> tensors) override {
    Uploads& uploads = is_send ? sends_ : collectives_;
    const auto give_back = [queue = queue_, credit = uploads.credit, is_send](int64_t bytes) {
      *credit += bytes;
      queue->Grant(bytes, is_send);
    };
    auto source = std::make_shared<StreamedSource>(
        std::move(tensors),
        StreamedSource::FlowControl{.on_release = give_back, .window_bytes = window_bytes_});
    if (source->owed_bytes() > 0) uploads.unfinished.emplace_back(tag, source);
    return source;
  }

  absl::Status Receive(uint64_t tag, base::ReceivedChunk& chunk) override {
    const auto bytes = static_cast<int64_t>(chunk.size());
    Uploads& uploads = sends_.IsNext(tag) ? sends_ : collectives_;
    const std::shared_ptr<StreamedSource> source =
        uploads.IsNext(tag) ? uploads.unfinished.front().second.lock() : nullptr;
    if (source == nullptr || !source->is_open() || bytes > source->owed_bytes())
      return base::Invalid("its chunks are out of order, or hold more than its shapes declare");
    if (const int64_t credit = *uploads.credit; bytes > credit)
      return base::Invalid("it sent ", bytes, " bytes with a credit of ", credit);
    *uploads.credit -= bytes;
    if (bytes == source->owed_bytes()) uploads.unfinished.pop_front();
    return source->Receive(chunk);
  }

 private:
  // Uploads that come one after the other, and share a credit.
  struct Uploads {
    explicit Uploads(int64_t first_credit)
        : credit(std::make_shared<std::atomic<int64_t>>(first_credit)) {}

    bool IsNext(uint64_t tag) const {
      return !unfinished.empty() && unfinished.front().first == tag;
    }

    const std::shared_ptr<std::atomic<int64_t>> credit;  // A source may outlive the reader.
    std::deque<std::pair<uint64_t, std::weak_ptr<StreamedSource>>> unfinished;  // With their tags.
  };

  const std::shared_ptr<SendQueue> queue_;
  const int64_t window_bytes_;
  Uploads collectives_, sends_;
};

class AcceptReader final : public ChunkReader {
 public:
  explicit AcceptReader(std::shared_ptr<SendQueue> queue) : queue_(std::move(queue)) {}

  std::shared_ptr<SliceSource> Expect(uint64_t tag, bool /*is_send*/,
                                      std::vector<base::TensorStripes> tensors) override {
    std::erase_if(uploads_, [](const auto& upload) { return upload.second.expired(); });
    const auto accept = [queue = queue_, tag] { queue->Accept(tag); };
    auto source = std::make_shared<StreamedSource>(std::move(tensors),
                                                   StreamedSource::FlowControl{.on_open = accept});
    uploads_[tag] = source;
    return source;
  }

  absl::Status Receive(uint64_t tag, base::ReceivedChunk& chunk) override {
    const auto found = uploads_.find(tag);
    const std::shared_ptr<StreamedSource> source =
        found != uploads_.end() ? found->second.lock() : nullptr;
    // Chunks may still be on their way when their call is answered or its round closes.
    if (source == nullptr) return absl::OkStatus();
    if (!source->is_open() || static_cast<int64_t>(chunk.size()) > source->owed_bytes()) {
      return base::Invalid(
          "its chunks came before it was accepted, or hold more than its shapes declare");
    }
    return source->Receive(chunk, /*keep_cached=*/true);
  }

 private:
  const std::shared_ptr<SendQueue> queue_;
  std::map<uint64_t, std::weak_ptr<StreamedSource>> uploads_;  // By tag.
};

}  // namespace

std::unique_ptr<ChunkReader> MakeCreditReader(std::shared_ptr<SendQueue> queue,
                                              int64_t window_bytes) {
  return std::make_unique<CreditReader>(std::move(queue), window_bytes);
}

std::unique_ptr<ChunkReader> MakeAcceptReader(std::shared_ptr<SendQueue> queue) {
  return std::make_unique<AcceptReader>(std::move(queue));
}

}  // namespace fanfold::server
