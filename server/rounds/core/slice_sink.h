// Where one rank's result of one round goes. Each transport has a subclass.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_SLICE_SINK_H_
#define FANFOLD_SERVER_ROUNDS_CORE_SLICE_SINK_H_

#include <limits>
#include <memory>

#include "server/rounds/core/round_output.h"
#include "server/rounds/core/slice.h"

namespace fanfold::server {

// A job calls Open, then Commit for each piece of the result in order, and then Close, all with the
// job's lock held. If the round fails, the job drops the sink without closing it.
//
// A sink either queues the pieces that Commit gives it, or is `in_place`: it copies each piece to
// the worker's memory in Write, while the piece is still in the processor's cache.
class SliceSink {
 public:
  virtual ~SliceSink() = default;

  virtual bool in_place() const = 0;

  // How many more bytes the sink should be given before its worker has read some. When that grows
  // from 0 or less, the transport calls Job::Resume.
  virtual int64_t room_bytes() const { return std::numeric_limits<int64_t>::max(); }

  // `bytes` is the size of all the pieces that will follow.
  virtual void Open(std::shared_ptr<const RoundOutput> output, int64_t bytes) = 0;

  // Only for a sink that is in place: copies part of what `slice` gave to `offset` in the result
  // tensor. Any number of threads may call it at once, without the job's lock and before Open.
  virtual void Write(const Slice& /*slice*/, int64_t /*offset*/, const Bytes& /*bytes*/) {}

  // The next piece of the result tensor `item`. A sink that is in place may use only its size.
  virtual void Commit(size_t item, const Bytes& piece) = 0;

  // For a sink that holds pieces until its worker has a place for them: passes on as many as it
  // can. A strict job calls it after every event, and closes the sink only once it holds none.
  virtual void Drain() {}
  virtual bool holds_pieces() const { return false; }

  // Whether the sink holds pieces that it will never pass on.
  virtual bool IsCutOff() const { return false; }

  virtual void Close() = 0;
};

// Gives a sink that queues a result whose tensors all have their data.
inline void SendWhole(const std::shared_ptr<const RoundOutput>& output, SliceSink& sink) {
  int64_t bytes = 0;
  for (size_t i = 0; i < output->items.size(); ++i)
    bytes += IsTied(output->ties, i) ? 0 : output->items[i].tensor.byte_count();
  sink.Open(output, bytes);
  for (size_t i = 0; i < output->items.size(); ++i) {
    if (IsTied(output->ties, i)) continue;
    const kernels::Tensor& tensor = output->items[i].tensor;
    sink.Commit(i, {tensor.data, tensor.byte_count()});
  }
  sink.Close();
}

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_SLICE_SINK_H_
