#include "client/cpp/calls/call_stream.h"

#include <map>

#include "client/cpp/fail.h"

namespace fanfold::internal {

CallStream::CallStream(const Shared& shared)
    : BidiCall(shared.loop, "/fanfold.v1.Runtime/Stream"),
      shared_(shared),
      queue_(shared.calls_per_message) {}

bool CallStream::Send(std::unique_ptr<CallAttempt> attempt) {
  Lock lock = TakeLock();
  if (failed()) return false;
  queue_.Add(*attempt);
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

bool CallStream::Cancel(uint64_t tag) {
  Lock lock = TakeLock();
  const auto found = attempts_.find(tag);
  if (found == attempts_.end()) return false;
  CallAttempt& attempt = *found->second;
  if (attempt.replied && !attempt.call->done.raised()) return true;
  queue_.Remove(attempt);
  if (!attempt.sent || attempt.replied) {
    const auto removed = attempts_.extract(found);
    lock.unlock();
    return false;
  }
  // The attempt stays, since the server may use its regions until it answers.
  queue_.AddCancel(tag);
  Flush(lock);
  return true;
}

void CallStream::OnEnded(const Error& error) {
  failed_at_ = Clock::now();
  // Sorted by tag, so that calls which are sent again keep their order.
  std::map<uint64_t, std::unique_ptr<CallAttempt>> orphans;
  {
    const Lock lock = TakeLock();
    for (auto& [tag, attempt] : attempts_) orphans[tag] = std::move(attempt);
    attempts_.clear();
  }
  for (auto& [tag, attempt] : orphans) {
    if (attempt->sent) {
      for (const AttachedRegion& region : attempt->regions) region.memory->Retire();
    }
    if (!attempt->call->done.raised()) shared_.settle(attempt->call, {error, attempt->sent, false});
  }
}

void CallStream::Deliver(const grpc::ByteBuffer& frame) {
  Parse<v1::StreamResponse>(frame, [&](const v1::StreamResponse& response, wire::Chunk& chunk) {
    for (const v1::Reply& reply : response.replies()) {
      Advance(reply.tag(), [&](CallAttempt& attempt) {
        attempt.replied = true;
        Decode(reply, attempt, shared_.memory);
      });
    }
    if (response.chunk_limit() > 0) {
      Lock lock = TakeLock();
      queue_.SetChunkLimit(response.chunk_limit());
      Flush(lock);
    }
    if (chunk.size() > 0) {
      Advance(response.chunk_tag(),
              [&](CallAttempt& attempt) { OrThrow(attempt.download.Receive(chunk)); });
    }
  });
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
    return;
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
  shared_.settle(call, std::move(outcome));
}

void CallStream::Drain() {
  failed_at_ = Clock::now();
  {
    const Lock lock = TakeLock();
    queue_.StopPacing();
  }
  HalfClose();
}

std::unique_ptr<CallAttempt> CallStream::Remove(uint64_t tag) {
  const Lock lock = TakeLock();
  std::unique_ptr<CallAttempt> attempt = std::move(attempts_.extract(tag).mapped());
  queue_.Remove(*attempt);
  return attempt;
}

}  // namespace fanfold::internal
