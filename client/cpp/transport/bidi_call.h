// One bidirectional gRPC call on the loop: starting it, keeping a read and a write going, and
// seeing it and its lanes end. A subclass says what the messages mean.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_BIDI_CALL_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_BIDI_CALL_H_

#include <grpcpp/generic/generic_stub.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "client/cpp/transport/channel_factory.h"
#include "client/cpp/transport/event_loop.h"
#include "client/cpp/transport/region_socket.h"
#include "client/cpp/transport/stream_lanes.h"
#include "proto/wire/frame.h"

namespace fanfold::internal {

// Thread-safe unless a method says otherwise.
class BidiCall : public StreamLanes::Owner, public std::enable_shared_from_this<BidiCall> {
 public:
  struct Connection {
    // The factory must outlive the call.
    const ChannelFactory* factory;
    std::shared_ptr<grpc::Channel> channel;
    // Null where memory cannot be shared.
    std::shared_ptr<RegionSocket> regions;
  };

  virtual ~BidiCall() = default;

  // Starts the call, which keeps itself alive until it has ended.
  void Start(Connection connection);

  const std::shared_ptr<RegionSocket>& regions() const { return regions_; }
  StreamLanes& lanes() const { return *lanes_; }
  bool connected() const { return state_ == State::kOpen; }
  bool ended() const { return state_ == State::kEnded; }

  // Cancels the gRPC call. OnEnded follows soon.
  void CancelCall();

  // Cancels the call, and returns once OnEnded has run. Must not be called on the poller.
  void Close();

 protected:
  using Lock = std::unique_lock<std::mutex>;

  BidiCall(EventLoop& loop, const char* method, const StreamLanes::Settings& lanes);

  // These three are called with the lock held. ExpectsMessage tells whether the server owes a
  // message.
  virtual bool HasMessage() const = 0;
  virtual grpc::ByteBuffer NextMessage() = 0;
  virtual bool ExpectsMessage() const = 0;

  // These two run on the poller, with no lock held. An Error from Deliver ends the call. By
  // OnEnded, the lanes have stopped touching memory.
  virtual void Deliver(const grpc::ByteBuffer& frame) = 0;
  virtual void OnEnded(const Error& error) = 0;

  // Parses the frame, gives the lanes their offer, and calls handle(Message, wire::Chunk). On the
  // poller only.
  template <typename Message, typename Handle>
  void Parse(const grpc::ByteBuffer& frame, Handle handle) {
    google::protobuf::Arena arena(arena_block_.data(), arena_block_.size());
    auto& message = *google::protobuf::Arena::CreateMessage<Message>(&arena);
    if (!wire::ParseFrame(frame, message, chunk_).ok()) {
      throw Error(Code::kInternal, factory_->target() + " sent a message that is not Fanfold's");
    }
    if (message.has_lanes()) lanes_->OnOffer(message.lanes(), context_.peer());
    handle(message, chunk_);
  }

  // The lanes' request as a serialized Message, or nothing if they have none.
  template <typename Message>
  std::string TakeLaneRequest() {
    if (!lanes_->has_request()) return "";
    Message message;
    *message.mutable_lanes() = lanes_->TakeRequest();
    return message.SerializeAsString();
  }

  // Writes the next message, if there is one and no write is under way. May release the lock.
  void Flush(Lock& lock);

  // Ends the client's side once HasMessage is false.
  void HalfClose();

  EventLoop& loop() const { return loop_; }
  Lock TakeLock() { return Lock(mutex_); }

 private:
  enum class State { kConnecting, kOpen, kBroken, kEnded };
  enum class Side { kOpen, kClosing, kClosed };

  // StreamLanes::Owner.
  void WatchForEnd() override { StartRead(); }
  void Abort(const Error& error) override;

  // Starts a read, unless one is under way.
  void StartRead();
  void StartReadSoon();
  void OnStarted(bool ok);
  void OnWritten();
  void OnRead(bool ok);
  void OnFinished();
  void Break(Lock& lock);

  EventLoop& loop_;
  const char* const method_;
  const std::shared_ptr<StreamLanes> lanes_;
  const ChannelFactory* factory_ = nullptr;
  std::shared_ptr<RegionSocket> regions_;
  // This reference to the channel outlives the one in context_, so that ThreadSanitizer can see the
  // last one go.
  std::shared_ptr<grpc::Channel> channel_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  EventLoop::Event on_started_, on_written_, on_read_, on_finished_;
  EventLoop::Signal finished_;
  std::atomic<State> state_ = State::kConnecting;  // Written under mutex_.

  std::mutex mutex_;
  Side side_ = Side::kOpen;
  bool writing_ = false;
  bool reading_ = false;
  std::atomic<bool> cancelled_ = false;

  // Only the poller uses the rest.
  std::shared_ptr<BidiCall> self_;
  grpc::ByteBuffer incoming_;
  wire::Chunk chunk_;
  std::vector<char> arena_block_;
  grpc::Status status_;
  bool was_connected_ = false;
  bool read_deferred_ = false;
  // Why the client itself has ended the call, if it has.
  std::optional<Error> abort_error_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_BIDI_CALL_H_
