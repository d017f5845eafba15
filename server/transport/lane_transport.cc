#include "server/transport/lane_transport.h"

#include "server/transport/streamed_source.h"

namespace fanfold::server {

struct LaneTransport::Shared {
  lanes::LaneGroup& group() const { return lanes->group(); }

  // Tells the job that an upload has new bytes, or has failed.
  void ReportUpload(uint64_t tag, const absl::Status& status) const {
    const std::shared_ptr<Job> alive = job.lock();
    if (alive != nullptr) alive->ReportUpload(member, tag, status);
  }

  int64_t RoomBytes() {
    const auto room = [this] { return lanes->window_bytes() - group().unwritten_bytes(); };
    if (const int64_t bytes = room(); bytes > 0) return bytes;
    // The room is read again, since a write may have ended before the flag was set.
    awaits_room = true;
    return room();
  }

  void OnWritten() {
    if (!awaits_room.exchange(false)) return;
    if (const std::shared_ptr<Job> alive = job.lock()) alive->Resume();
  }

  const std::shared_ptr<StreamLanes> lanes;
  const std::shared_ptr<SendQueue> queue;
  const std::weak_ptr<Job> job;
  const Job::MemberId member;
  std::atomic<uint64_t> released_bytes = 0;  // In all of the worker's uploads.
  std::atomic<bool> awaits_room = false;
};

class LaneTransport::Sink final : public SliceSink {
 public:
  Sink(std::shared_ptr<Shared> shared, uint64_t tag, std::shared_ptr<SliceSink> on_stream)
      : shared_(std::move(shared)), tag_(tag), on_stream_(std::move(on_stream)) {}

  ~Sink() override {
    if (lane_tag_ != 0 && !closed_) shared_->group().CancelSend(lane_tag_);
  }

  bool in_place() const override { return false; }

  int64_t room_bytes() const override {
    return std::min(on_stream_->room_bytes(), shared_->RoomBytes());
  }

  void Open(std::shared_ptr<const RoundOutput> output, int64_t bytes) override {
    if (!shared_->lanes->ShouldCarry(bytes)) return on_stream_->Open(std::move(output), bytes);
    const auto on_written = [weak = std::weak_ptr(shared_)](int64_t /*written*/) {
      if (const std::shared_ptr<Shared> shared = weak.lock()) shared->OnWritten();
    };
    lane_tag_ = shared_->group().Send(bytes, {on_written});
    shared_->queue->Push(SendQueue::Result{.tag = tag_,
                                           .output = std::move(output),
                                           .delivery = SendQueue::Result::Delivery::kChunked,
                                           .lane_tag = lane_tag_});
  }

  void Commit(size_t item, const Bytes& piece) override {
    if (lane_tag_ == 0) return on_stream_->Commit(item, piece);
    shared_->group().Append(lane_tag_, {std::span(piece.data.get(), piece.size), piece.data});
  }

  void Close() override {
    closed_ = true;
    if (lane_tag_ == 0) on_stream_->Close();
  }

 private:
  const std::shared_ptr<Shared> shared_;
  const uint64_t tag_;
  const std::shared_ptr<SliceSink> on_stream_;
  uint64_t lane_tag_ = 0;  // 0 unless the result goes on the lanes.
  bool closed_ = false;
};

LaneTransport::LaneTransport(std::shared_ptr<StreamLanes> lanes, std::shared_ptr<SendQueue> queue,
                             const std::shared_ptr<Job>& job, Job::MemberId member)
    : shared_(new Shared{std::move(lanes), std::move(queue), job, member}),
      elastic_(job->config().elastic()) {}

std::shared_ptr<SliceSource> LaneTransport::Expect(uint64_t tag, uint64_t lane_tag,
                                                   std::vector<base::TensorStripes> tensors) {
  StreamedSource::FlowControl flow;
  flow.on_destroyed = [shared = shared_, lane_tag] { shared->group().CancelReceive(lane_tag); };
  if (elastic_) {
    flow.on_open = [queue = shared_->queue, tag] { queue->Accept(tag); };
    flow.on_room = [shared = shared_] { shared->group().Flush(); };
  } else {
    flow.on_release = [shared = shared_](int64_t bytes) { shared->released_bytes += bytes; };
    // A stripe keeps its memory until all of it is released.
    flow.window_bytes = shared_->lanes->window_bytes() + base::kStripeBytes;
  }
  const int64_t bytes = TotalBytes(tensors);
  const auto source = std::make_shared<StreamedSource>(std::move(tensors), std::move(flow));

  // The source cancels the transfer as it is destroyed, so these two can use plain pointers.
  lanes::Receiver receiver;
  const uint64_t start = std::exchange(announced_bytes_, announced_bytes_ + bytes);
  receiver.place = [source = source.get(), shared = shared_.get(), start,
                    elastic = elastic_](int64_t offset) -> absl::StatusOr<std::span<std::byte>> {
    // The lead is negative if a later upload was released first, as a send's may be.
    const auto lead = static_cast<int64_t>(start + offset - shared->released_bytes);
    if (elastic ? !source->Admits(offset) : lead >= shared->lanes->window_bytes())
      return std::span<std::byte>();
    return source->Place(offset);
  };
  receiver.on_arrived = std::bind_front(&StreamedSource::SetArrived, source.get());
  receiver.on_progress = [weak = std::weak_ptr(shared_), tag](const auto& arrived) {
    if (const std::shared_ptr<Shared> shared = weak.lock())
      shared->ReportUpload(tag, arrived.status());
  };
  shared_->group().Receive(lane_tag, bytes, std::move(receiver)).IgnoreError();
  return source;
}

std::shared_ptr<SliceSink> LaneTransport::MakeSink(uint64_t tag,
                                                   std::shared_ptr<SliceSink> on_stream) const {
  return std::make_shared<Sink>(shared_, tag, std::move(on_stream));
}

}  // namespace fanfold::server
