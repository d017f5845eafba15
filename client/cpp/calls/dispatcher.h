// The life of a call: choosing its target, sending it, trying again, and ending it.

#ifndef FANFOLD_CLIENT_CPP_CALLS_DISPATCHER_H_
#define FANFOLD_CLIENT_CPP_CALLS_DISPATCHER_H_

#include <google/protobuf/message_lite.h>

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/calls/call.h"
#include "client/cpp/calls/endpoint.h"

namespace fanfold::internal {

// A Client, its Futures and its Jobs share one dispatcher. Thread-safe.
class Dispatcher : public std::enable_shared_from_this<Dispatcher> {
 public:
  // Throws Error if no target answers. Without `fetch_info` the constructor calls no server. The
  // dispatcher then stages no tensor in shared memory, asks for no lanes for its calls, and assumes
  // that any op may write.
  Dispatcher(const std::vector<std::string>& targets, ClientOptions options,
             bool fetch_info = true);

  // Ends every call, and the loop's thread.
  void Close();

  const ClientOptions& options() const { return options_; }
  bool closed() const { return closed_; }
  EventLoop& loop() { return loop_; }
  Memory& memory() { return memory_; }
  std::deque<Endpoint>& endpoints() { return endpoints_; }

  // Throws Error if called on the poller, where a wait would deadlock.
  void RefuseInCallback() const;

  // Returns the finished call, or throws its Error.
  std::shared_ptr<Call> Perform(Request request);
  Future Submit(Request request) { return FutureOf(Start(std::move(request))); }

  // As Perform and Submit, for a call that has already started.
  std::shared_ptr<Call> Wait(std::shared_ptr<Call> call);
  Future FutureOf(std::shared_ptr<Call> call);

  // Gives a call its outcome. On the poller only.
  void Finish(Call& call, std::optional<Error> error);

  bool Await(Call& call, Clock::time_point deadline = kNever);
  void Cancel(const std::shared_ptr<Call>& call);
  void After(Call& call, EventLoop::Task task) { loop_.After(call.done, std::move(task)); }

  // KeepError keeps an error alive until the dispatcher ends, or has kept kKeptErrors more. See
  // Future::error.
  static constexpr size_t kKeptErrors = 1024;
  void KeepError(std::shared_ptr<const Error> error);

  // Calls a unary method of one target. The call must be safe to repeat. Returns the response's
  // bytes.
  std::string CallUnary(const std::string& method, const std::string& request,
                        const CallOptions& options, size_t target = 0);

  // Waits for the lanes of the first target's call stream. Returns why it has none, or nothing if
  // it has some.
  std::string AwaitLanes(Clock::time_point deadline);

  // Makes a shared region, and attaches it to the first server that can map it.
  std::shared_ptr<Region> AllocateShared(size_t size);

 private:
  // What the client uses of the first InfoResponse that it gets.
  struct ServerFacts {
    size_t memory_limit = 0;
    ReadOnlyOps read_only_ops;
    bool offers_lanes = false;
  };

  ServerFacts FetchServerFacts();

  // The error of a call that the server may have run.
  Error WithUnknownOutcome(Code code, const char* message, const Request& request) const;

  std::string CallUnaryOnAny(size_t begin, size_t end, const std::string& method,
                             const std::string& request, Clock::time_point deadline);
  std::shared_ptr<Call> Start(Request request, bool waits = false);
  std::shared_ptr<CallStream> ChooseStream(const Request& request);

  // If the caller `waits` for the call, this may make the attempt itself, and return its outcome.
  std::optional<AttemptOutcome> Dispatch(const std::shared_ptr<Call>& call, bool waits = false);

  // These run on the poller.
  void Settle(const std::shared_ptr<Call>& call, AttemptOutcome outcome);
  std::optional<Clock::time_point> NextAttempt(Call& call);
  void Retry(const std::shared_ptr<Call>& call);
  void Expire(Call& call);
  void TrimPeriodically();

  const ClientOptions options_;
  EventLoop loop_;
  std::deque<Endpoint> endpoints_;
  const ServerFacts server_;
  Memory memory_;
  const CallStream::Shared stream_shared_;
  std::atomic<uint64_t> next_tag_ = 1;
  std::atomic<size_t> turn_ = 0;
  std::atomic<bool> closed_ = false;
  std::mutex kept_mutex_;
  std::deque<std::shared_ptr<const Error>> kept_errors_;
};

// Parses what Dispatcher::CallUnary returned.
void ParseResponse(const std::string& bytes, google::protobuf::MessageLite& response);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_DISPATCHER_H_
