// The lanes of one gRPC stream, at either end. lanes.proto gives the protocol.

#ifndef FANFOLD_BASE_LANES_LANE_GROUP_H_
#define FANFOLD_BASE_LANES_LANE_GROUP_H_

#include <chrono>
#include <functional>
#include <memory>

#include "base/lanes/handshake.h"
#include "base/lanes/transfer.h"

namespace fanfold::lanes {

// Cuts transfers into frames for whichever lane has room, and puts arriving frames in place.
// Thread-safe, and no call waits for the network. Callbacks never run inside a call to the group.
class LaneGroup {
 public:
  enum class Role : uint8_t { kClient, kServer };

  struct Settings {
    Role role = Role::kClient;

    // Whether earlier transfers go first. Otherwise transfers take turns. A client's transfer even
    // waits for earlier ones that have no bytes ready, until they are sent or cancelled.
    bool in_order = false;
    int64_t frame_bytes = 0;
    std::chrono::microseconds keepalive{};

    // A lane has ended or stalled (UNAVAILABLE), or has carried a bad frame (INVALID_ARGUMENT).
    // Called at most once, on a lane's thread, with no lock held. The owner should call Close.
    std::function<void(const absl::Status& why)> on_failed;

    // The rest are optional, and are called in the same way.

    // A server's group has got a receipt.
    std::function<void()> on_receipt;

    // A lane has read or written a frame of that many tensor bytes.
    std::function<void(int64_t bytes)> on_frame_read, on_frame_written;
  };

  static std::shared_ptr<LaneGroup> Create(Settings settings);

  // Closes the group.
  virtual ~LaneGroup() = default;

  virtual void Add(std::shared_ptr<LaneSocket> socket) = 0;
  virtual int lane_count() const = 0;

  // The size of the frames that are cut from here on.
  virtual int64_t frame_bytes() const = 0;
  virtual void SetFrameBytes(int64_t bytes) = 0;

  // Opens an outgoing transfer of `bytes`, above 0, and returns its tag. The caller must announce
  // the tags in the order that it gets them.
  virtual uint64_t Send(int64_t bytes, Sender sender) = 0;

  // Queues the transfer's next bytes, or drops them if it was cancelled. They leave after Flush.
  virtual void Append(uint64_t tag, Piece piece) = 0;

  // Opens an announced transfer. Fails if the tag is not above the last. Frames that wait for it go
  // on after Flush. With 0 bytes, the transfer's frames are discarded. A client's group sends the
  // receipt itself.
  virtual absl::Status Receive(uint64_t tag, int64_t bytes, Receiver receiver) = 0;

  // Fails as Receive would.
  virtual absl::Status CheckTag(uint64_t tag) const = 0;

  // Wakes the lanes that have something new to write, or that wait to read.
  virtual void Flush() = 0;

  // Once one of these returns, no lane touches the transfer's memory. Each waits at most for a
  // system call or an `on_arrived` in progress, and does nothing for a transfer that has ended.
  virtual void CancelSend(uint64_t tag) = 0;
  virtual void CancelReceive(uint64_t tag) = 0;

  // An outgoing transfer is open until it is cancelled, or written and, at a server, has a receipt.
  virtual int64_t open_sends() const = 0;

  // The bytes that have been appended, and neither written nor cancelled.
  virtual int64_t unwritten_bytes() const = 0;

  // The shortest round trip that TCP has seen on any lane, or 0 with no lane.
  virtual std::chrono::microseconds round_trip() const = 0;

  // Cancels every transfer, now and later, and closes the lanes.
  virtual void Close() = 0;
};

}  // namespace fanfold::lanes

#endif  // FANFOLD_BASE_LANES_LANE_GROUP_H_
