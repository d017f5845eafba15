#include "client/cpp/calls/call_stream.h"

#include <algorithm>
#include <map>

#include "client/cpp/fail.h"

namespace fanfold::internal {

CallStream::CallStream(const Shared& shared, std::unique_ptr<CallSocket> call_socket)
    : BidiCall(shared.loop, "/fanfold.v1.Runtime/Stream", {.wanted = shared.wants_lanes}),
      shared_(shared),
      call_socket_(std::move(call_socket)),
      queue_(shared.calls_per_message) {}

std::optional<AttemptOutcome> CallStream::RunHere(CallAttempt& attempt) {
  const Call& call = *attempt.call;
  if (call_socket_ == nullptr || call.request.verb != Request::Verb::kRun ||
      call.deadline != kNever || attempt.needs_stream || attempt.upload.remaining_bytes() > 0)
    return std::nullopt;
  // The run must not overtake an open call.
  if (const Lock lock = TakeLock(); failed() || !attempts_.empty()) return std::nullopt;
  v1::Reply reply;
  const CallSocket::Outcome outcome = call_socket_->Exchange(attempt.message, reply);
  if (outcome == CallSocket::Outcome::kNotSent || CodeFromWire(reply.code()) == Code::kAborted)
    return std::nullopt;
  if (outcome == CallSocket::Outcome::kLost) {
    for (const AttachedRegion& region : attempt.regions) region.memory->Retire();
    Drain();
    return AttemptOutcome{Error(Code::kUnavailable, "the connection to the server was lost"), true,
                          false};
  }
  try {
    Decode(reply, attempt, shared_.memory, programs_);
  } catch (const Error& error) {
    if (error.code() == Code::kUnavailable) Drain();
    return AttemptOutcome{error};
  }
  return AttemptOutcome();
}

bool CallStream::Send(std::unique_ptr<CallAttempt> attempt) {
  Lock lock = TakeLock();
  if (failed()) return false;
  if (MustWaitForLanes(*attempt)) {
    held_.push_back(attempt.get());
    // The wait leaves the call half of its time, for chunks.
    const Clock::time_point now = Clock::now();
    const Clock::duration patience = (attempt->call->deadline - now) / 2;
    if (patience < kLanePatience) lanes().StopWaitingAt(now + patience);
  } else {
    Enqueue(*attempt);
  }
  const uint64_t tag = attempt->tag;
  attempts_.emplace(tag, std::move(attempt));
  if (!shared_.loop.OnPoller() || queue_.full()) {
    Flush(lock);
  } else if (!std::exchange(flush_posted_, true)) {
    // The other callbacks of this event may submit too, and their calls share the message.
    shared_.loop.Post([this, self = shared_from_this()] {
      Lock posted_lock = TakeLock();
      flush_posted_ = false;
      Flush(posted_lock);
    });
  }
  return true;
}

// A call that involves a resident tensor waits behind any other that does, to keep their order.
bool CallStream::MustWaitForLanes(const CallAttempt& attempt) const {
  if (!lanes().opening() && held_.empty()) return false;
  const auto stateful = [](const CallAttempt* one) { return one->call->request.IsStateful(); };
  return attempt.upload.remaining_bytes() > 0 ||
         attempt.call->request.verb == Request::Verb::kGet ||
         (stateful(&attempt) && std::ranges::any_of(held_, stateful));
}

void CallStream::Enqueue(CallAttempt& attempt) {
  if (lanes().Carries(attempt.upload.remaining_bytes())) {
    attempt.lane_upload =
        lanes().Send(attempt.tag, std::exchange(attempt.upload, {}), /*windowed=*/false);
    AnnounceLaneUpload(attempt);
    unannounced_.push_back(&attempt);
  }
  queue_.Add(attempt);
}

void CallStream::Unqueue(CallAttempt& attempt) {
  if (!attempt.sent) {
    std::erase(held_, &attempt);
    std::erase(unannounced_, &attempt);
  }
  queue_.Remove(attempt);
  attempt.lane_upload.reset();
}

grpc::ByteBuffer CallStream::NextMessage() {
  if (lanes().has_request()) {
    const grpc::Slice request(TakeLaneRequest<v1::StreamRequest>());
    return {&request, 1};
  }
  grpc::ByteBuffer message = queue_.NextMessage();
  for (; !unannounced_.empty() && unannounced_.front()->sent; unannounced_.pop_front()) {
    unannounced_.front()->lane_upload->Start();
  }
  return message;
}

void CallStream::OnLanesChanged() {
  Lock lock = TakeLock();
  if (!lanes().opening()) {
    for (CallAttempt* attempt : std::exchange(held_, {})) Enqueue(*attempt);
  }
  Flush(lock);
  if (lock) lock.unlock();
  HalfCloseIfDrained();
}

bool CallStream::Cancel(uint64_t tag) {
  if (const Lock lock = TakeLock(); attempts_.contains(tag) && attempts_.at(tag)->replied) {
    return true;
  }
  return Withdraw(tag);
}

bool CallStream::Withdraw(uint64_t tag) {
  Lock lock = TakeLock();
  const auto found = attempts_.find(tag);
  if (found == attempts_.end()) return false;
  CallAttempt& attempt = *found->second;
  Unqueue(attempt);
  if (!attempt.sent || attempt.replied) {
    const auto removed = attempts_.extract(found);
    lock.unlock();
    HalfCloseIfDrained();
    return false;
  }
  // The attempt stays, since the server may use its regions until it answers.
  queue_.AddCancel(tag);
  Flush(lock);
  return true;
}

void CallStream::OnEnded(const Error& error) {
  failed_at_ = Clock::now();
  if (call_socket_ != nullptr) call_socket_->Close();
  // Sorted by tag, so that calls which are sent again keep their order.
  std::map<uint64_t, std::unique_ptr<CallAttempt>> orphans;
  {
    const Lock lock = TakeLock();
    for (auto& [tag, attempt] : attempts_) orphans[tag] = std::move(attempt);
    attempts_.clear();
    held_.clear();
    unannounced_.clear();
  }
  for (auto& [tag, attempt] : orphans) {
    if (attempt->sent) {
      for (const AttachedRegion& region : attempt->regions) region.memory->Retire();
    }
    if (attempt->call->done.raised()) continue;
    // The lanes may have brought the last of a result just before the stream ended.
    const bool whole = attempt->replied && attempt->download.missing_bytes() == 0;
    shared_.settle(attempt->call,
                   whole ? AttemptOutcome() : AttemptOutcome{error, attempt->sent, false});
  }
}

void CallStream::Deliver(const grpc::ByteBuffer& frame) {
  Parse<v1::StreamResponse>(frame, [&](const v1::StreamResponse& response, wire::Chunk& chunk) {
    for (const v1::Reply& reply : response.replies()) {
      Advance(reply.tag(), [&](CallAttempt& attempt) {
        if (std::exchange(attempt.replied, true)) FailMalformed("a tag that was answered before");
        Decode(reply, attempt, shared_.memory, programs_);
        if (reply.lane_tag() != 0) lanes().Receive(reply.tag(), reply.lane_tag(), attempt.download);
      });
      lanes().DiscardUnlessReceived(reply.lane_tag());
    }
    if (response.chunk_limit() > 0) {
      Lock lock = TakeLock();
      queue_.SetChunkLimit(response.chunk_limit());
      Flush(lock);
    }
    if (chunk.size() > 0) {
      Advance(response.chunk_tag(), [&](CallAttempt& attempt) { attempt.download.Receive(chunk); });
    }
  });
}

void CallStream::OnTransferDone(uint64_t tag) {
  if (const Lock lock = TakeLock(); !attempts_.contains(tag) || !attempts_.at(tag)->replied) return;
  Advance(tag, [](CallAttempt& /*attempt*/) {});
}

template <typename Step>
void CallStream::Advance(uint64_t tag, Step step) {
  CallAttempt* attempt = nullptr;
  {
    const Lock lock = TakeLock();
    const auto found = attempts_.find(tag);
    if (found == attempts_.end()) return;
    attempt = found->second.get();
  }
  const std::shared_ptr<Call> call = attempt->call;
  if (call->done.raised()) {
    Remove(tag);
    return HalfCloseIfDrained();
  }
  AttemptOutcome outcome;
  try {
    step(*attempt);
    if (attempt->download.missing_bytes() > 0) return;
  } catch (const Error& error) {
    if (error.code() == Code::kUnavailable) Drain();
    outcome.error = error;
  }
  Remove(tag);
  HalfCloseIfDrained();
  shared_.settle(call, std::move(outcome));
}

void CallStream::Drain() {
  failed_at_ = Clock::now();
  const Lock lock = TakeLock();
  queue_.StopPacing();
}

// A half-close could overtake the bytes on the lanes, and the server would take their upload for a
// short one. So it waits for the replies to such calls.
void CallStream::HalfCloseIfDrained() {
  if (!failed()) return;
  const auto awaits_lanes = [](const auto& entry) {
    return entry.second->lane_upload != nullptr && !entry.second->replied;
  };
  if (const Lock lock = TakeLock();
      !held_.empty() || std::ranges::any_of(attempts_, awaits_lanes)) {
    return;
  }
  HalfClose();
}

std::unique_ptr<CallAttempt> CallStream::Remove(uint64_t tag) {
  const Lock lock = TakeLock();
  std::unique_ptr<CallAttempt> attempt = std::move(attempts_.extract(tag).mapped());
  Unqueue(*attempt);
  return attempt;
}

}  // namespace fanfold::internal
