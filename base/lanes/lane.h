// One open lane: it moves frames whenever its socket is ready, and watches for a stall.

#ifndef FANFOLD_BASE_LANES_LANE_H_
#define FANFOLD_BASE_LANES_LANE_H_

#include <asio/steady_timer.hpp>

#include "base/lanes/incoming.h"
#include "base/lanes/lane_group.h"
#include "base/lanes/lane_socket.h"
#include "base/lanes/outgoing.h"

namespace fanfold::lanes {

// What the lanes of one group share. Thread-safe.
struct GroupState {
  explicit GroupState(LaneGroup::Settings given);

  bool is_server() const { return settings.role == LaneGroup::Role::kServer; }

  const LaneGroup::Settings settings;
  Outgoing outgoing;
  Incoming incoming;

  // Counts the calls of LaneGroup::Flush, so that a lane which is about to wait cannot miss one.
  std::atomic<uint64_t> flushes = 0;
  std::atomic<bool> ended = false;  // The group has failed or is closed.
};

// Any thread may call the public methods. The rest run on the socket's thread.
class Lane : public std::enable_shared_from_this<Lane> {
 public:
  Lane(std::shared_ptr<GroupState> group, std::shared_ptr<LaneSocket> socket);

  void Start();

  // Each does nothing, and returns false, unless that side waits for LaneGroup::Flush.
  bool WakeReader() { return Wake(reading_); }
  bool WakeWriter() { return Wake(writing_); }

  bool on_its_thread() const { return socket_->loop().get_executor().running_in_this_thread(); }
  std::chrono::microseconds round_trip() const;

  // A server leaves the connection open until the client has closed it. Otherwise the client could
  // see the lane end before it sees why its stream has.
  void Close();

 private:
  // The reading or the writing half of the lane.
  struct Side {
    const LaneSocket::Wait socket_event;
    std::atomic<bool> awaits_owner = false;
    bool awaits_socket = false;
    int64_t bytes_at_tick = 0;
    int64_t quiet_ticks = 0;  // Ticks in a row at which no byte had moved.
  };

  bool Wake(Side& side);
  void RunSoon(Side& side);
  void Run(Side& side);
  void Tick();
  void Fail(const absl::Status& why);
  void DiscardUntilClosed();

  const std::shared_ptr<GroupState> group_;
  const std::shared_ptr<LaneSocket> socket_;
  const int descriptor_;
  FrameReader reader_;
  FrameWriter writer_;
  Side reading_{LaneSocket::Wait::wait_read}, writing_{LaneSocket::Wait::wait_write};
  asio::steady_timer timer_;
};

}  // namespace fanfold::lanes

#endif  // FANFOLD_BASE_LANES_LANE_H_
