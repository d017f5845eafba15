// What the sinks that write to a worker's shared memory have in common.

#ifndef FANFOLD_SERVER_TRANSPORT_IN_PLACE_SINK_H_
#define FANFOLD_SERVER_TRANSPORT_IN_PLACE_SINK_H_

#include "server/metrics/metrics.h"
#include "server/transport/send_queue.h"

namespace fanfold::server {

// A subclass defines Write. The worker hears of the result only once all of it is written.
class InPlaceSink : public SliceSink {
 public:
  InPlaceSink(std::shared_ptr<SendQueue> queue, uint64_t tag, Metrics& metrics)
      : metrics_(metrics), queue_(std::move(queue)), tag_(tag) {}

  bool in_place() const final { return true; }

  void Open(std::shared_ptr<const RoundOutput> output, int64_t /*bytes*/) final {
    output_ = std::move(output);
  }

  void Commit(size_t /*item*/, const Bytes& piece) final {
    metrics_.CountBytes(Traffic::kSharedOut, piece.size);
  }

  void Close() final {
    using Result = SendQueue::Result;
    queue_->Push(Result{tag_, std::move(output_), Result::Delivery::kInPlace});
  }

 protected:
  Metrics& metrics_;

 private:
  const std::shared_ptr<SendQueue> queue_;
  const uint64_t tag_;
  std::shared_ptr<const RoundOutput> output_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_IN_PLACE_SINK_H_
