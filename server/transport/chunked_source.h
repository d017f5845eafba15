// Tensors whose bytes follow their contribution on the gRPC stream, in chunks.

#ifndef FANFOLD_SERVER_TRANSPORT_CHUNKED_SOURCE_H_
#define FANFOLD_SERVER_TRANSPORT_CHUNKED_SOURCE_H_

#include <deque>

#include "absl/synchronization/mutex.h"
#include "base/chunk_receiver.h"
#include "server/rounds/core/slice_source.h"

namespace fanfold::server {

// The stream's reader calls Receive, and the job calls the rest. Chunks are copied without the
// job's lock, into the destinations that the job names.
class ChunkedSource final : public SliceSource {
 public:
  // The source calls these with the job's lock held.
  struct FlowControl {
    std::function<void()> on_open = [] {};
    std::function<void(int64_t bytes)> on_release = [](int64_t) {};
    int64_t window_bytes = std::numeric_limits<int64_t>::max();
  };

  // `tensors` has NoStripes() for each tensor that travels in another way.
  ChunkedSource(std::vector<base::TensorStripes> tensors, FlowControl flow);

  bool is_open() const;

  // Requires an open source, and no more than owed_bytes(). Fails if the job has no memory.
  //
  // It does not call on_progress. The reader resumes the job once it has let go of the source, so
  // that a round which then closes can free the tensors at once.
  absl::Status Receive(base::ReceivedChunk& chunk);

  void Open(const Receiver& receiver) override;
  int64_t ArrivedBytes(const Slice& next) const override;
  Bytes Take(const Slice& slice) override;
  void Release(const Slice& slice) override { flow_.on_release(slice.length); }
  int64_t owed_bytes() const override;
  int64_t peak_bytes() const override { return std::min(total_bytes_, flow_.window_bytes); }

 private:
  const int64_t total_bytes_;
  const FlowControl flow_;
  Destination destination_;  // Constant once `open_` is set.

  // Only the stream's reader uses these.
  SliceCursor unstarted_;  // The stripes that have no destination yet.
  Bytes unfilled_;         // The rest of the last destination.

  mutable absl::Mutex mutex_;
  bool open_ ABSL_GUARDED_BY(mutex_) = false;
  std::deque<Bytes> destinations_ ABSL_GUARDED_BY(mutex_);  // Without the bytes already taken.
  int64_t received_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t taken_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_CHUNKED_SOURCE_H_
