// The steps that every call shares: admission, claims on resident tensors, cancellation and commit.

#ifndef FANFOLD_SERVER_RUNTIME_REQUEST_H_
#define FANFOLD_SERVER_RUNTIME_REQUEST_H_

#include <atomic>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/chunk_receiver.h"
#include "server/runtime/caller.h"
#include "server/runtime/calls.h"

namespace fanfold::server {

// The parts of the server that every request uses.
struct RequestContext {
  kernels::BufferPool& pool;
  Store& store;
  Scheduler& scheduler;
  Metrics& metrics;
  const std::atomic<bool>& draining;
};

// Fills in a call's arguments, or says why the call is malformed. It runs only once the request is
// admitted, so an overloaded server decodes nothing that it refuses.
using ArgsDecoder = absl::FunctionRef<absl::Status(CallArgs&)>;

// One call, from its arrival to its reply. The caller's thread calls Accept, fills upload() and
// calls Start; it may call Stop at any point. The request then waits for its resident tensors,
// executes and finishes, on whichever threads do that work.
class Request : public std::enable_shared_from_this<Request> {
 public:
  struct Origin {
    std::shared_ptr<Caller> caller;
    Method method;
    uint64_t tag;
    Clock::time_point arrival, deadline;
  };

  Request(const RequestContext& context, Origin origin)
      : context_(context), origin_(std::move(origin)) {}
  virtual ~Request();

  // Takes a queue ticket and the inputs' memory. If it returns false, the request has finished.
  bool Accept(ArgsDecoder decode);

  // Leaves upload() to be filled by other threads, in any order. Stop calls `cancel`, after which
  // they must not touch it.
  void DelegateUpload(std::function<void()> cancel) { cancel_upload_ = std::move(cancel); }
  bool upload_is_delegated() const { return cancel_upload_ != nullptr; }

  // Requires that upload() is complete.
  void Start();

  // Ends the request with `why`, unless it is already too late to leave the store unchanged.
  void Stop(absl::Status why);

  // These two require that the request has finished. TakeResult may be called once, on success.
  const absl::Status& status() const { return status_; }
  virtual CallResult TakeResult() = 0;

  // Stops counting the request's tensors as the client's. Call it before the reply's last frame is
  // sent, or the client's next request could be refused for memory that the client has read.
  void EndHold() { usage().held_bytes -= held_bytes_.exchange(0); }

  // The memory in which to serialize the reply, or null for a small reply.
  const std::shared_ptr<ReplyMemory>& reply_memory() const { return reply_memory_; }

  const Origin& origin() const { return origin_; }
  base::ChunkReceiver& upload() { return upload_; }

  // The resident tensors that the request reads or writes.
  const std::map<Key, Store::Claim>& claims() const { return transaction_.claims; }

 protected:
  // Checks the arguments, adds claims and takes memory. It may move from `args`.
  virtual absl::Status Prepare(CallArgs& args) = 0;

  // Runs once the claims hold their snapshot and the guards have passed. It must lead to Finish.
  virtual void Execute() = 0;

  // Takes the request out of any queue that Execute put it in. Stop calls it.
  virtual void Interrupt() {}

  // Frees what the result does not need. Finish calls it.
  virtual void Release() {}

  // Commits the claims' changes if `status` is OK, and hands the request to its caller.
  void Finish(absl::Status status);

  // These two are for Prepare.
  absl::StatusOr<Store::Claim*> AddClaim(std::string_view name_space, std::string_view name,
                                         bool writes);
  absl::Status AddGuards(std::string_view name_space, std::span<const VersionGuard> guards);

  static absl::Status CheckExists(const Store::Claim& claim);

  // Counts `bytes` as the client's until EndHold. It fails if that would leave too little memory
  // for other clients.
  absl::Status Hold(int64_t bytes);

  // Takes the memory for a reply message of up to `bytes`, unless that is small. Call it before
  // anything is changed.
  absl::Status ReserveReply(int64_t bytes);

  // See Store::SetOverwrites.
  void SetOverwrites(bool overwrites) { context_.store.SetOverwrites(transaction_, overwrites); }

  // Fails once the request has been stopped or has expired.
  absl::Status CheckLive(Clock::time_point now) const;

  ClientUsage& usage() const { return *origin_.caller->usage; }
  bool on_stream() const { return origin_.caller->is_stream; }
  base::ChunkReceiver* upload_if_stream() { return on_stream() ? &upload_ : nullptr; }

  const RequestContext& context_;
  const Origin origin_;
  Scheduler::QueueTicket ticket_;
  std::atomic<bool> stopped_ = false;
  absl::Status stop_status_;  // Set before stopped_.

 private:
  absl::Status Admit();
  void OnGranted();
  absl::Status CheckClientLimit(int64_t bytes) const;

  base::ChunkReceiver upload_;
  std::function<void()> cancel_upload_;
  Store::Transaction transaction_;
  std::vector<std::pair<const Store::Claim*, uint64_t>> guards_;
  bool started_ = false;
  bool granted_ = false;
  std::atomic<int64_t> held_bytes_ = 0;
  std::shared_ptr<ReplyMemory> reply_memory_;
  absl::Status status_;
};

// The status of a request whose deadline has passed.
absl::Status DeadlineExceeded();

// A timeout of 0, or of a year or more, gives no deadline.
Clock::time_point DeadlineAfter(Clock::time_point now, std::chrono::microseconds timeout);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RUNTIME_REQUEST_H_
