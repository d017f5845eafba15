// Tensors whose bytes follow their contribution, in chunks or in a lane's frames.

#ifndef FANFOLD_SERVER_TRANSPORT_STREAMED_SOURCE_H_
#define FANFOLD_SERVER_TRANSPORT_STREAMED_SOURCE_H_

#include <atomic>
#include <deque>

#include "absl/synchronization/mutex.h"
#include "base/chunk_receiver.h"
#include "server/rounds/core/slice_source.h"

namespace fanfold::server {

// Thread-safe. The transport fills it without the job's lock, straight into the destinations that
// the job names. Offsets count the bytes of all its stripes, in order.
//
// It does not call on_progress. The transport tells the job once it has let go of the source, so
// that a round which then closes can free the tensors at once.
class StreamedSource final : public SliceSource {
 public:
  // The source may call these with the job's lock held.
  struct FlowControl {
    std::function<void()> on_open = [] {};
    std::function<void(int64_t bytes)> on_release = [](int64_t) {};
    std::function<void()> on_room = [] {};  // After Admits has said no.
    std::function<void()> on_destroyed = [] {};
    int64_t window_bytes = std::numeric_limits<int64_t>::max();
  };

  // `tensors` has NoStripes() for each tensor that travels in another way.
  StreamedSource(std::vector<base::TensorStripes> tensors, FlowControl flow);
  ~StreamedSource() override { flow_.on_destroyed(); }

  bool is_open() const;

  // Whether `offset` is within Receiver::max_lead_bytes.
  bool Admits(int64_t offset);

  // The memory from `offset`, which has not arrived, to the end of its stripe. It is empty until
  // the source is open. Fails if the job has no memory.
  absl::StatusOr<std::span<std::byte>> Place(int64_t offset);

  // The first `bytes` are in place.
  void SetArrived(int64_t bytes);

  // Copies in the next bytes. Requires an open source, and no more than owed_bytes().
  // `keep_cached` is for bytes that are about to be read, however many more will follow.
  absl::Status Receive(base::ReceivedChunk& chunk, bool keep_cached = false);

  void Open(const Receiver& receiver) override;
  int64_t ArrivedBytes(const Slice& next) const override;
  Bytes Take(const Slice& slice) override;
  void Release(const Slice& slice) override;
  int64_t owed_bytes() const override;
  int64_t peak_bytes() const override { return std::min(total_bytes_, flow_.window_bytes); }

 private:
  struct Stripe {
    int64_t offset;
    Bytes memory;
  };

  const int64_t total_bytes_;
  const FlowControl flow_;

  mutable absl::Mutex mutex_;
  Destination destination_ ABSL_GUARDED_BY(mutex_);     // Null until the source is open.
  std::deque<Stripe> stripes_ ABSL_GUARDED_BY(mutex_);  // Those placed, and not yet taken whole.
  SliceCursor unplaced_ ABSL_GUARDED_BY(mutex_);
  int64_t max_lead_bytes_ ABSL_GUARDED_BY(mutex_) = std::numeric_limits<int64_t>::max();
  std::atomic<bool> awaits_room_ = false;
  int64_t placed_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t arrived_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t taken_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_STREAMED_SOURCE_H_
