// Tensors that pass through a ShmPipe, stripe by stripe. Each stripe's result replaces it in its
// slot, or else the result goes through a second pipe.

#ifndef FANFOLD_SERVER_TRANSPORT_PIPE_TRANSPORT_H_
#define FANFOLD_SERVER_TRANSPORT_PIPE_TRANSPORT_H_

#include <array>

#include "server/rounds/core/slice_source.h"
#include "server/transport/in_place_sink.h"
#include "server/transport/shm_pipe.h"

namespace fanfold::server {

// The source of one contribution. It can be its sink too, in a collective whose result for a slice
// goes to the slice's own offset.
class PipeTransport final : public SliceSource, public InPlaceSink {
 public:
  // `stripes` counts those that the contribution has on this server.
  PipeTransport(std::shared_ptr<ShmPipe> pipe, int64_t stripes, std::shared_ptr<SendQueue> queue,
                uint64_t tag, Metrics& metrics)
      : InPlaceSink(std::move(queue), tag, metrics),
        pipe_(std::move(pipe)),
        first_claimed_(pipe_->Claim(stripes)) {}

  using InPlaceSink::Open;
  void Open(const Receiver& receiver) override { pipe_->Listen(receiver.on_progress); }

  int64_t ArrivedBytes(const Slice& next) const override;
  Bytes Take(const Slice& slice) override;
  void Release(const Slice& slice) override;
  bool IsBorrowed(size_t /*item*/) const override { return true; }
  using InPlaceSink::IsCutOff;
  bool IsCutOff(const Slice& next) const override;

  void Write(const Slice& slice, int64_t offset, const Bytes& bytes) override;

 private:
  // The memory of the tensor's byte at `offset`, which belongs to the slice's stripe.
  std::byte* Locate(const Slice& slice, int64_t offset) const;

  const std::shared_ptr<ShmPipe> pipe_;
  const int64_t first_claimed_;

  // The slots that are in use, by Slice::stripe modulo the size. `pipe_` keeps their memory alive.
  std::array<std::byte*, ShmPipe::kMaxSlots> slots_{};
};

// A sink that packs a result of `bytes` into the slots of a pipe of its own. It calls `on_room`
// when the worker has freed a slot.
std::shared_ptr<SliceSink> MakePipeSink(std::shared_ptr<ShmPipe> pipe, int64_t bytes,
                                        std::function<void()> on_room,
                                        std::shared_ptr<SendQueue> queue, uint64_t tag,
                                        Metrics& metrics);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_PIPE_TRANSPORT_H_
