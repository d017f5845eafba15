// Tensors that pass through a ShmPipe, stripe by stripe. Each stripe's result replaces it in its
// slot.

#ifndef FANFOLD_SERVER_TRANSPORT_PIPE_TRANSPORT_H_
#define FANFOLD_SERVER_TRANSPORT_PIPE_TRANSPORT_H_

#include <array>

#include "server/rounds/core/slice_source.h"
#include "server/transport/in_place_sink.h"
#include "server/transport/shm_pipe.h"

namespace fanfold::server {

// Both the source and the sink of one contribution. It serves only a collective whose result for a
// slice goes to the slice's own offset.
class PipeTransport final : public SliceSource, public InPlaceSink {
 public:
  PipeTransport(std::shared_ptr<ShmPipe> pipe, std::shared_ptr<SendQueue> queue, uint64_t tag,
                Metrics& metrics)
      : InPlaceSink(std::move(queue), tag, metrics), pipe_(std::move(pipe)) {}

  using InPlaceSink::Open;
  void Open(const Receiver& receiver) override { pipe_->Listen(receiver.on_progress); }

  int64_t ArrivedBytes(const Slice& next) const override;
  Bytes Take(const Slice& slice) override;
  void Release(const Slice& slice) override;
  bool IsBorrowed(size_t /*item*/) const override { return true; }
  bool IsCutOff(const Slice& next) const override;

  void Write(const Slice& slice, int64_t offset, const Bytes& bytes) override;

 private:
  // The memory of the tensor's byte at `offset`, which belongs to the slice's stripe.
  std::byte* Locate(const Slice& slice, int64_t offset) const;

  const std::shared_ptr<ShmPipe> pipe_;

  // The slots that are in use, by Slice::stripe modulo the size. `pipe_` keeps their memory alive.
  std::array<std::byte*, ShmPipe::kMaxSlots> slots_{};
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_PIPE_TRANSPORT_H_
