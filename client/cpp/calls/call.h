// One request, from its submission to its outcome, across any number of attempts.

#ifndef FANFOLD_CLIENT_CPP_CALLS_CALL_H_
#define FANFOLD_CLIENT_CPP_CALLS_CALL_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <unordered_set>

#include "client/cpp/calls/graph.h"
#include "client/cpp/transport/event_loop.h"
#include "fanfold/client.h"

namespace fanfold::internal {

class CallStream;

// The lower-case names of the ops that, by the server's Info, change no resident tensor.
using ReadOnlyOps = std::unordered_set<std::string>;

struct Request {
  enum class Verb { kRun, kExplain, kPut, kPutIfAbsent, kGet, kDelete };

  // Whether the request involves a resident tensor, and so must go to the first target.
  bool IsStateful() const;

  // Whether the request may change a resident tensor. An op that the server did not list may.
  bool MayWrite(const ReadOnlyOps& read_only_ops) const;

  // Whether running the request twice is the same as running it once.
  bool IsRepeatable(const ReadOnlyOps& read_only_ops) const;

  // Throws Error for mistakes that the server cannot see, or that would keep it from parsing the
  // message.
  void Validate() const;

  Verb verb = Verb::kRun;
  // Null unless the verb is kRun or kExplain.
  std::shared_ptr<const Graph> graph;
  // The operands, including the graph's constants. A put has one, named after the resident tensor.
  NamedOperands inputs;
  // The resident tensor to get, delete, or make of `zeros`.
  std::string name;
  std::optional<std::pair<DType, Shape>> zeros;
  CallOptions options;
};

// Once a call has been sent, only the poller touches it until `done` is raised. From then on the
// outcome is constant.
struct Call {
  Request request;
  Clock::time_point deadline = kNever;

  // The stream and the tag of the latest attempt.
  std::weak_ptr<CallStream> stream;
  uint64_t tag = 0;

  size_t retries = 0;
  Clock::time_point retry_until;
  bool cancelled = false;
  // Set only for a round of a job, which is a call with no request. It cancels the round.
  std::function<void()> cancel;

  EventLoop::Signal done;
  std::shared_ptr<const Error> error;
  // A put leaves its handle in `updated`. A get leaves its tensor in `outputs`.
  Result result;
  bool stored = false;
  uint64_t version = 0;
  std::unique_ptr<Explanation> explanation;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_CALL_H_
