// Feeds an Upload to a stream's lanes, a few frames ahead of the sockets. After Start, the lanes'
// threads do the feeding, so a frame costs no trip through the event loop.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_LANE_UPLOAD_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_LANE_UPLOAD_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "base/lanes/lane_group.h"
#include "client/cpp/transport/upload.h"

namespace fanfold::internal {

// Thread-safe.
class LaneUpload {
 public:
  struct Settings {
    std::shared_ptr<lanes::LaneGroup> group;
    // Unless null: how far the upload may run ahead of its result. The number may change.
    std::shared_ptr<const std::atomic<int64_t>> window_bytes;
    // Runs on a lane's thread after the last byte is written.
    std::function<void()> on_done;
  };

  // Opens the transfer. The upload must have bytes.
  LaneUpload(Upload upload, Settings settings);
  LaneUpload(const LaneUpload&) = delete;

  // Cancels the transfer. Once this returns, no thread touches the upload's memory.
  ~LaneUpload();

  uint64_t lane_tag() const;

  // Whether every byte has been written.
  bool done() const;

  // Call this once the transfer's announcement is certain to be sent. The server stops reading a
  // lane at a frame that was never announced.
  void Start();

  // Returns a function to call with the bytes of the result that have arrived so far, which moves
  // the window. The function may outlive this object.
  std::function<void(int64_t result_bytes)> WindowMover() const;

 private:
  struct State;
  const std::shared_ptr<State> state_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_LANE_UPLOAD_H_
