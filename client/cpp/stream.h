// One Runtime.Stream call, which carries all of a client's calls to one server until it breaks.

#ifndef FANFOLD_CLIENT_CPP_STREAM_H_
#define FANFOLD_CLIENT_CPP_STREAM_H_

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "client/cpp/exchange.h"
#include "client/cpp/loop.h"
#include "client/cpp/outbox.h"

namespace fanfold::internal {

// How an attempt at a call ended.
struct Attempt {
  std::optional<Error> error;
  // Whether the server may have seen the call, and whether it said what became of it.
  bool sent = true;
  bool answered = true;
};

// The Error for a gRPC call to `target` that failed as a whole.
Error TransportError(const std::string& target, const grpc::Status& status, bool connected);

// Thread-safe unless a method says otherwise.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  // What the streams of a client have in common. It outlives them.
  struct Host {
    Loop& loop;
    Memory& memory;
    size_t calls_per_message;
    // Called on the driver at the end of each attempt whose call is not yet done.
    std::function<void(const std::shared_ptr<Call>&, Attempt)> settle;
  };

  // `regions` is null where memory cannot be shared.
  Stream(const Host& host, std::string target, std::shared_ptr<RegionSocket> regions);

  // The stream keeps itself alive from here until it has ended.
  void Start(const std::shared_ptr<grpc::Channel>& channel);

  const std::shared_ptr<RegionSocket>& regions() const { return regions_; }
  bool connected() const { return state_ == State::kOpen; }
  bool ended() const { return state_ == State::kEnded; }

  // When it last ended, or said that its server is stopping.
  Clock::time_point failed_at() const { return failed_at_; }

  // Returns false, having done nothing, if the stream has ended.
  bool Send(std::unique_ptr<Exchange> exchange);

  // Stops the work on a tag. Returns true if its call will be settled all the same, when the server
  // answers. On the driver only.
  bool Cancel(uint64_t tag);

  // Ends the stream, and returns once its calls are settled. Not on the driver.
  void Close();

 private:
  enum class State { kConnecting, kOpen, kBroken, kEnded };
  using Lock = std::unique_lock<std::mutex>;

  // Writes the next message, if there is one and its turn has come. May release the lock.
  void Flush(Lock& lock);
  // Starts a read, unless one is under way.
  void Listen();
  void ListenSoon();
  void OnStarted(bool ok);
  void OnWritten();
  void OnRead(bool ok);
  void OnFinished();
  void Break(Lock& lock);
  void Deliver(const grpc::ByteBuffer& frame);

  // Lets `step` work on the tag's exchange, and settles the call if it is then whole or has failed.
  template <typename Step>
  void Advance(uint64_t tag, Step step);
  std::unique_ptr<Exchange> Remove(uint64_t tag);

  const Host& host_;
  const std::string target_;
  const std::shared_ptr<RegionSocket> regions_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  Loop::Event on_started_, on_written_, on_read_, on_finished_;
  Loop::Signal finished_;
  std::atomic<State> state_ = State::kConnecting;  // Written under mutex_.
  std::atomic<Clock::time_point> failed_at_;

  std::mutex mutex_;
  // Only the driver removes an exchange, so it may use one without the lock.
  std::unordered_map<uint64_t, std::unique_ptr<Exchange>> exchanges_;
  Outbox outbox_;
  bool writing_ = false;
  bool reading_ = false;
  bool flush_posted_ = false;

  // The driver's own.
  std::shared_ptr<Stream> self_;
  grpc::ByteBuffer incoming_;
  wire::Chunk chunk_;
  std::vector<char> arena_block_;
  grpc::Status status_;
  bool was_connected_ = false;
  bool listen_deferred_ = false;
  std::optional<Error> protocol_error_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_STREAM_H_
