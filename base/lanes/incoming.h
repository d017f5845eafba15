// The transfers that a stream's lanes are receiving, and the reader of one lane's frames.

#ifndef FANFOLD_BASE_LANES_INCOMING_H_
#define FANFOLD_BASE_LANES_INCOMING_H_

#include <map>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "base/lanes/frame.h"
#include "base/lanes/transfer.h"

namespace fanfold::lanes {

// Thread-safe. LaneGroup gives the meanings of what it shares with this class.
class Incoming {
 public:
  // `on_ended` gets the tag of each transfer that is whole or cancelled.
  explicit Incoming(std::function<void(uint64_t tag)> on_ended) : on_ended_(std::move(on_ended)) {}

  absl::Status CheckTag(uint64_t tag) const;
  absl::Status Open(uint64_t tag, int64_t bytes, Receiver receiver);
  void Cancel(uint64_t tag);
  void Close();

  bool lacks_bytes() const;

 private:
  friend class FrameReader;
  struct Transfer;

  // Reserves a frame's range of its transfer. It gives nothing if the tag has not been announced,
  // and null if the frame should be discarded.
  absl::StatusOr<std::optional<std::shared_ptr<Transfer>>> Claim(const FrameHeader& header);

  // Records that part of a claimed range is in place, and tells the transfer's receiver.
  void MarkArrived(Transfer& transfer, int64_t begin, int64_t end);

  const std::function<void(uint64_t)> on_ended_;
  mutable absl::Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Transfer>> open_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_tag_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t claimed_runs_ ABSL_GUARDED_BY(mutex_) = 0;  // In all open transfers.
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

// Reads one lane's frames into place. One thread uses it.
class FrameReader {
 public:
  struct Events {
    std::function<void(uint64_t tag)> on_receipt;
    std::function<void(int64_t bytes)> on_frame;
  };

  FrameReader(Incoming& incoming, Events events)
      : incoming_(incoming), events_(std::move(events)) {}

  // Reads until a frame ends or it has to wait. A bad frame is INVALID_ARGUMENT.
  absl::StatusOr<Pause> ReadSome(ByteStream& stream);

  // All bytes read so far, with headers.
  int64_t total_bytes() const { return total_bytes_; }

 private:
  // Each gives nothing if the next step can follow at once.
  absl::StatusOr<std::optional<Pause>> ReadHeader(ByteStream& stream);
  absl::StatusOr<std::optional<Pause>> ClaimFrame();
  absl::StatusOr<std::optional<Pause>> ReadBody(ByteStream& stream);

  // The count of bytes read, or nothing if the receiver has no room for them yet.
  absl::StatusOr<std::optional<size_t>> ReadIntoPlace(ByteStream& stream);
  void ReportArrived();

  Incoming& incoming_;
  const Events events_;
  int64_t total_bytes_ = 0;

  FrameHeader header_;
  size_t header_bytes_ = 0;
  bool claimed_ = false;
  std::shared_ptr<Incoming::Transfer> transfer_;  // Null while a frame is being discarded.
  int64_t body_bytes_ = 0, reported_bytes_ = 0;
};

}  // namespace fanfold::lanes

#endif  // FANFOLD_BASE_LANES_INCOMING_H_
