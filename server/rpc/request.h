// One call, from its arrival to its reply, whether unary or on a stream.

#ifndef FANFOLD_SERVER_RPC_REQUEST_H_
#define FANFOLD_SERVER_RPC_REQUEST_H_

#include <atomic>
#include <memory>
#include <vector>

#include "fanfold/v1/runtime.pb.h"
#include "proto/wire/chunks.h"
#include "server/rpc/services.h"

namespace fanfold::server {

class Request;

// A server whose memory is full still answers with a message of this size.
inline constexpr int64_t kLargestUncountedReply = 16 << 10;

// What one client holds of the server. A client is a stream, or all unary calls of a connection.
struct ClientShare {
  Scheduler::ClientQueue queue;
  std::atomic<int64_t> held_bytes = 0;  // By its uploads and its results, until they are sent.
};

// Pool memory for one reply's message, which counts against a client's share while it lives.
class ReplyMemory {
 public:
  ReplyMemory(std::shared_ptr<ClientShare> share, kernels::Buffer buffer, int64_t size)
      : share_(std::move(share)), buffer_(std::move(buffer)), size_(size) {
    share_->held_bytes += size_;
  }
  ReplyMemory(const ReplyMemory&) = delete;
  ~ReplyMemory() { share_->held_bytes -= size_; }

  std::span<std::byte> bytes() const { return {buffer_.get(), static_cast<size_t>(size_)}; }

 private:
  const std::shared_ptr<ClientShare> share_;
  const kernels::Buffer buffer_;
  const int64_t size_;
};

// Where requests come from, and their replies go.
class Caller {
 public:
  virtual ~Caller() = default;

  // Called once for each request, on any thread.
  virtual void OnFinished(std::shared_ptr<Request> request) = 0;

  bool is_stream = false;
  std::shared_ptr<ClientShare> share;  // Set before its first request.
};

// The caller's one thread calls Accept, fills upload() and calls Start; it may call Stop at any
// point. The request then claims its resident names, executes, and finishes, on whatever threads.
class Request : public std::enable_shared_from_this<Request> {
 public:
  struct Origin {
    Services& services;
    std::shared_ptr<Caller> caller;
    Method method;
    uint64_t tag;
    Clock::time_point arrival, deadline;
  };

  explicit Request(Origin origin) : origin_(std::move(origin)) {}
  virtual ~Request();

  // Takes a place in the queue and the inputs' memory. On failure the request has finished.
  bool Accept(const v1::Call& call);

  void Start();

  // Ends it with `why` as soon as that can be done with nothing changed.
  void Stop(absl::Status why);

  // Once finished.
  void WriteReply(v1::Reply& reply, wire::ChunkSender& chunks);

  // Returns its share of the caller's memory. Call it before the reply's last frame leaves, or the
  // client's next request could find that share still taken.
  void EndHold() { share().held_bytes -= std::exchange(held_bytes_, 0); }

  // What ReserveReply took, or null. The reply's frame is made in it.
  const std::shared_ptr<ReplyMemory>& reply_memory() const { return reply_memory_; }

  const Origin& origin() const { return origin_; }
  base::ChunkReceiver& upload() { return upload_; }

  // The resident names that it touches.
  const std::map<Key, Store::Claim>& claims() const { return transaction_.claims; }

 protected:
  // Copies all that it needs from the call.
  virtual absl::Status Decode(const v1::Call& call) = 0;

  // Runs once the claims hold their snapshot and the guards have passed. Must lead to Finish.
  virtual void Execute() = 0;

  // For Stop, after Execute may have begun.
  virtual void Interrupt() {}

  // Lets go of what the response does not need.
  virtual void Release() {}

  virtual void WriteResponse(v1::Reply& reply, wire::ChunkSender& chunks) = 0;

  // On success, commits the claims' changes.
  void Finish(absl::Status status);

  // Runs `work` on a thread that may take its time.
  void Later(std::function<void()> work);

  absl::StatusOr<Store::Claim*> Claim(const std::string& name_space, const std::string& name,
                                      bool writes);
  absl::Status Guard(const std::string& name_space,
                     const google::protobuf::RepeatedPtrField<v1::VersionGuard>& guards);
  static absl::Status CheckExists(const Store::Claim& claim);

  // Counts bytes against the caller's share of the memory, which keeps some free for the others.
  absl::Status Hold(int64_t bytes);

  // Takes the memory for a reply message of up to `bytes`, unless it is small. Call it before
  // anything is changed.
  absl::Status ReserveReply(int64_t bytes);

  // See Store::SetOverwrites.
  void SetOverwrites(bool overwrites) { services().store.SetOverwrites(transaction_, overwrites); }

  // Not OK once it has been stopped or has expired.
  absl::Status CheckLive(Clock::time_point now) const;

  Services& services() const { return origin_.services; }
  ClientShare& share() const { return *origin_.caller->share; }
  bool on_stream() const { return origin_.caller->is_stream; }
  base::ChunkReceiver* upload_if_stream() { return on_stream() ? &upload_ : nullptr; }

  const Origin origin_;
  Scheduler::QueueTicket ticket_;
  std::atomic<bool> stopped_ = false;
  absl::Status stop_status_;  // Set before stopped_.

 private:
  void OnGranted();
  absl::Status CheckShare(int64_t bytes) const;

  base::ChunkReceiver upload_;
  Store::Transaction transaction_;
  std::vector<std::pair<const Store::Claim*, uint64_t>> guards_;
  bool started_ = false;
  bool granted_ = false;
  int64_t held_bytes_ = 0;
  std::shared_ptr<ReplyMemory> reply_memory_;
  absl::Status status_;
};

absl::Status DeadlineExceeded();

// A timeout of 0, or of a year or more, is none.
Clock::time_point DeadlineAfter(Clock::time_point now, std::chrono::microseconds timeout);

// Each in the file of its name. The first serves Explain too, and the second the store's calls.
std::shared_ptr<Request> MakeRunRequest(Request::Origin origin);
std::shared_ptr<Request> MakeStoreRequest(Request::Origin origin);
std::shared_ptr<Request> MakeInfoRequest(Request::Origin origin);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_REQUEST_H_
