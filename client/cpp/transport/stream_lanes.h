// The lanes of one gRPC stream: asking for them, dialling them, and opening transfers on them.
// lanes.proto gives the protocol.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_STREAM_LANES_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_STREAM_LANES_H_

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "client/cpp/transport/channel_factory.h"
#include "client/cpp/transport/download.h"
#include "client/cpp/transport/event_loop.h"
#include "client/cpp/transport/lane_upload.h"
#include "fanfold/v1/lanes.pb.h"

namespace fanfold::internal {

// The longest that anything waits for a stream's first lanes, before it uses chunks.
inline constexpr Clock::duration kLanePatience = std::chrono::seconds(2);

// Thread-safe unless a method says otherwise.
class StreamLanes : public std::enable_shared_from_this<StreamLanes> {
 public:
  // The stream. These run on the poller with no lock held, and never after Close.
  class Owner {
   public:
    // has_request() or opening() may have changed.
    virtual void OnLanesChanged() = 0;

    // An upload or a download of the call or the round with this tag is complete.
    virtual void OnTransferDone(uint64_t tag) = 0;

    // A lane has ended, so the stream may have too.
    virtual void WatchForEnd() = 0;

    // Ends the stream with this error.
    virtual void Abort(const Error& error) = 0;

   protected:
    ~Owner() = default;
  };

  struct Settings {
    bool wanted = true;
    // As in lanes::LaneGroup::Settings.
    bool in_order = false;
    Clock::duration dial_timeout = kLanePatience;
  };

  StreamLanes(EventLoop& loop, Owner& owner, const Settings& settings)
      : loop_(loop), owner_(&owner), settings_(settings) {}

  // Asks for lanes, if they are wanted and the target can have them. Call it before the stream's
  // first write. The factory must last until Close.
  void Start(const ChannelFactory& factory);

  // Whether the first offer, or one of its dials, is still awaited.
  bool opening() const { return opening_; }

  // Makes opening() false by then. A lane that opens later is used all the same.
  void StopWaitingAt(Clock::time_point time);

  // Waits while opening(), and returns why there is no lane, or nothing if there is one. Must not
  // be called on the poller.
  std::string AwaitOpening(Clock::time_point deadline);

  // What the stream must write next, ahead of any announcement.
  bool has_request() const { return has_request_; }
  v1::LaneRequest TakeRequest();

  // Dials the offer's tickets. `peer` is ClientContext::peer(). On the poller only.
  void OnOffer(const v1::LaneOffer& offer, const std::string& peer);

  // The server has answered the request with no offer. On the poller only.
  void OnNoOffer() { StopWaiting(); }

  // Whether an upload of this size should use the lanes.
  bool Carries(size_t bytes) const { return bytes >= min_upload_bytes_; }

  // Opens an upload that the lanes carry, for the call or the round `tag`. The caller must announce
  // uploads in the order in which it opens them. A `windowed` one stays within the server's window
  // of its result.
  std::unique_ptr<LaneUpload> Send(uint64_t tag, Upload upload, bool windowed);

  // Every lane_tag that the server announces must go to DiscardUnlessReceived, after Receive if its
  // bytes are wanted. `on_progress` may be null. These two are for the poller only, and throw Error
  // if the announcement is malformed.
  void Receive(uint64_t tag, uint64_t lane_tag, Download& download,
               std::function<void(int64_t bytes)> on_progress = nullptr);
  void DiscardUnlessReceived(uint64_t lane_tag);

  // Cancels every transfer, and closes the lanes. On the poller only, once the stream has ended.
  void Close();

 private:
  using Task = std::function<void(StreamLanes&)>;

  // A task for the poller that runs `task`, unless the lanes are closed or gone by then.
  EventLoop::Task Guarded(Task task);

  // A function that any thread may call, to have the poller call Owner::OnTransferDone.
  std::function<void()> DoneReporter(uint64_t tag);

  void MakeGroup(const v1::LaneOffer& offer);
  void Dial(const lanes::LaneAddress& address, const std::string& ticket);
  void OnDialled(const std::string& ticket, const absl::Status& status);
  void OnLaneFailed(const absl::Status& why);
  void StopWaiting();
  void EndOpening();

  static constexpr size_t kNoUploads = SIZE_MAX;

  EventLoop& loop_;
  Owner* owner_;  // Null after Close.
  const Settings settings_;
  const ChannelFactory* factory_ = nullptr;

  std::atomic<bool> opening_ = false;
  EventLoop::Signal opened_;
  std::atomic<bool> has_request_ = false;
  // kNoUploads while there is no lane to use.
  std::atomic<size_t> min_upload_bytes_ = kNoUploads;
  const std::shared_ptr<std::atomic<int64_t>> window_bytes_ =
      std::make_shared<std::atomic<int64_t>>();

  // The first offer sets this, before Carries can be true.
  std::shared_ptr<lanes::LaneGroup> group_;

  std::mutex mutex_;  // Guards the next four.
  v1::LaneRequest request_;
  std::string why_none_;
  std::map<std::string, std::shared_ptr<lanes::LaneSocket>> dialled_;  // By ticket, until opened.
  bool closed_ = false;

  // Only the poller uses the rest.
  v1::LaneOffer offer_;
  int dials_ = 0;
  bool failed_ = false;
  uint64_t last_received_ = 0;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_STREAM_LANES_H_
