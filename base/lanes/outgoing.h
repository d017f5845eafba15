// The transfers that a stream's lanes are sending, and the writer of one lane's frames.

#ifndef FANFOLD_BASE_LANES_OUTGOING_H_
#define FANFOLD_BASE_LANES_OUTGOING_H_

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/lanes/frame.h"
#include "base/lanes/transfer.h"

namespace fanfold::lanes {

// Thread-safe. LaneGroup gives the meanings of what it shares with this class.
class Outgoing {
 public:
  struct Settings {
    int64_t frame_bytes = 0;
    bool in_order = false;
    bool awaits_receipts = false;
  };

  explicit Outgoing(const Settings& settings) : settings_(settings) {
    SetFrameBytes(settings.frame_bytes);
  }

  int64_t frame_bytes() const { return frame_bytes_; }
  void SetFrameBytes(int64_t bytes) {
    frame_bytes_ = std::clamp<int64_t>(bytes, 1, kMaxFrameBytes);
  }

  uint64_t Open(int64_t bytes, Sender sender);
  void Append(uint64_t tag, Piece piece);
  void Cancel(uint64_t tag);
  void Close();

  // The peer has the transfer, or wants no more of it.
  void OnReceipt(uint64_t tag);

  // Queues a receipt, which goes ahead of all bytes.
  void AddReceipt(uint64_t tag);
  bool has_receipt() const;

  int64_t open_count() const;
  int64_t unwritten_bytes() const { return unwritten_bytes_; }

  // About how many frames are ready for a lane to take.
  int64_t ready_frames() const;

 private:
  friend class FrameWriter;
  struct Frame;

  struct Transfer {
    int64_t bytes = 0;
    std::shared_ptr<const Sender> sender;  // Null once all is written.
    std::deque<Piece> queued;
    int64_t appended = 0, framed = 0, written = 0;
    std::vector<std::shared_ptr<Frame>> in_flight;
  };
  using Transfers = std::map<uint64_t, Transfer>;

  // Null if there is nothing to send.
  std::shared_ptr<Frame> TakeFrame();
  Transfers::iterator NextToSend() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MarkWritten(const std::shared_ptr<Frame>& frame);

  const Settings settings_;
  std::atomic<int64_t> frame_bytes_ = 0;
  std::atomic<int64_t> unwritten_bytes_ = 0;
  mutable absl::Mutex mutex_;
  Transfers open_ ABSL_GUARDED_BY(mutex_);
  std::deque<uint64_t> receipts_ ABSL_GUARDED_BY(mutex_);
  int64_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // Appended, and not yet in a frame.
  uint64_t last_tag_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t last_framed_tag_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

// Writes one lane's frames from where their bytes lie. One thread uses it.
class FrameWriter {
 public:
  FrameWriter(Outgoing& outgoing, std::function<void(int64_t bytes)> on_frame)
      : outgoing_(outgoing), on_frame_(std::move(on_frame)) {}

  // Writes until a frame ends or it has to wait.
  absl::StatusOr<Pause> WriteSome(ByteStream& stream);

  // Makes a heartbeat the next frame, unless a frame is being written.
  void AddHeartbeat();

  // All bytes written so far, with headers.
  int64_t total_bytes() const { return total_bytes_; }

 private:
  // Returns whether the frame has been written whole.
  absl::StatusOr<bool> WriteFrame(ByteStream& stream);

  Outgoing& outgoing_;
  const std::function<void(int64_t)> on_frame_;
  std::shared_ptr<Outgoing::Frame> frame_;
  std::vector<std::span<const std::byte>> unwritten_;  // Reused, so that a write allocates nothing.
  int64_t total_bytes_ = 0;
};

}  // namespace fanfold::lanes

#endif  // FANFOLD_BASE_LANES_OUTGOING_H_
