// What the owner of a transfer gives to its lanes.

#ifndef FANFOLD_BASE_LANES_TRANSFER_H_
#define FANFOLD_BASE_LANES_TRANSFER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "absl/status/statusor.h"

namespace fanfold::lanes {

// Consecutive bytes to send. They must stay as they are until they are written or cancelled. The
// lanes drop `owner`, which may be null, once they no longer read the bytes.
struct Piece {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
};

// How far an outgoing transfer has got. The lanes' threads call these with no lock held. Calls may
// overlap, and one may follow a cancellation.
struct Sender {
  // Follows each frame, with the total written. A receipt that comes early counts as all of them.
  std::function<void(int64_t bytes)> on_written;

  // Comes before the last frame is written, and so before the peer has the whole transfer.
  std::function<void()> on_last_frame = [] {};
};

// Where a transfer's bytes go. The lanes' threads call these.
//
// `place` and `on_arrived` are never running or called once CancelReceive or Close has returned. So
// they must not call the group, or wait for a lock that a caller of those two holds.
struct Receiver {
  // Memory for some of the bytes from `offset` on, which the socket reads straight into. An empty
  // span makes the lane wait for LaneGroup::Flush. An error cancels the transfer. Several threads
  // may call it at once.
  std::function<absl::StatusOr<std::span<std::byte>>(int64_t offset)> place;

  // The first `bytes` of the transfer are in place. Calls come one at a time, with rising counts.
  std::function<void(int64_t bytes)> on_arrived = [](int64_t) {};

  // Follows each call of `on_arrived` with the same count, or an error of `place` with that error.
  // No lock is held, so it may do anything. Calls may overlap, and one may follow a cancellation.
  std::function<void(const absl::StatusOr<int64_t>& bytes)> on_progress;
};

}  // namespace fanfold::lanes

#endif  // FANFOLD_BASE_LANES_TRANSFER_H_
