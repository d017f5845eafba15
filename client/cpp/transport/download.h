// Where the bytes of a reply's `chunked` tensors go, as they arrive in chunks or on lanes.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_DOWNLOAD_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_DOWNLOAD_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/chunk_receiver.h"
#include "base/lanes/lane_group.h"

namespace fanfold::internal {

// For one thread at a time. The lanes' threads use it by themselves, between ReceiveFrom and the
// destructor.
class Download {
 public:
  Download() = default;
  Download(const Download&) = delete;

  // Once this returns, no lane touches the memory that was given to Expect.
  ~Download();

  // Appends a place for the bytes to come, whose memory the caller keeps alive. `on_filled` runs
  // once the place is full, on the thread that filled it, and before missing_bytes counts it.
  void Expect(std::span<std::byte> place, std::function<void()> on_filled = nullptr);

  size_t arrived_bytes() const { return arrived_bytes_; }
  size_t missing_bytes() const { return places_.total_bytes() - arrived_bytes_; }
  bool on_lanes() const { return group_ != nullptr; }

  // Copies the chunk into place. Throws Error, and copies nothing, if it has too many bytes.
  void Receive(base::ReceivedChunk& chunk);

  // Has the lanes fill all of the places. `on_progress` is as in lanes::Receiver. Throws Error if
  // the group refuses the tag.
  void ReceiveFrom(std::shared_ptr<lanes::LaneGroup> group, uint64_t lane_tag,
                   std::function<void(int64_t bytes)> on_progress);

 private:
  // `on_filled` is due once `end` bytes of the download have arrived.
  struct Callback {
    size_t end;
    std::function<void()> on_filled;
  };

  void MarkArrived(size_t bytes);

  base::ChunkReceiver places_;
  std::vector<Callback> callbacks_;
  size_t next_callback_ = 0;
  std::atomic<size_t> arrived_bytes_ = 0;
  std::shared_ptr<lanes::LaneGroup> group_;
  uint64_t lane_tag_ = 0;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_DOWNLOAD_H_
