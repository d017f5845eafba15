#include "client/cpp/stream.h"

#include <map>

#include "client/cpp/fail.h"

namespace fanfold::internal {

Stream::Stream(const Host& host)
    : Link(host.loop, "/fanfold.v1.Runtime/Stream"), host_(host), outbox_(host.calls_per_message) {}

bool Stream::Send(std::unique_ptr<Exchange> exchange) {
  Lock lock = TakeLock();
  if (spent()) return false;
  outbox_.Add(*exchange);
  const uint64_t tag = exchange->tag;
  exchanges_.emplace(tag, std::move(exchange));
  if (!host_.loop.OnDriver() || outbox_.full()) {
    Flush(lock);
  } else if (!std::exchange(flush_posted_, true)) {
    // The other callbacks of this event may submit too, and their calls share the message.
    host_.loop.Post([this, self = shared_from_this()] {
      Lock posted_lock = TakeLock();
      flush_posted_ = false;
      Flush(posted_lock);
    });
  }
  return true;
}

bool Stream::Cancel(uint64_t tag) {
  Lock lock = TakeLock();
  const auto found = exchanges_.find(tag);
  if (found == exchanges_.end()) return false;
  Exchange& exchange = *found->second;
  if (exchange.replied && !exchange.call->done.raised()) return true;
  outbox_.Remove(exchange);
  if (!exchange.sent || exchange.replied) {
    const auto removed = exchanges_.extract(found);
    lock.unlock();
    return false;
  }
  // The exchange stays, since the server may use its regions until it answers.
  outbox_.AddCancel(tag);
  Flush(lock);
  return true;
}

void Stream::OnEnded(const Error& error) {
  failed_at_ = Clock::now();
  // By tag, so that calls which are sent again keep their order.
  std::map<uint64_t, std::unique_ptr<Exchange>> orphans;
  {
    const Lock lock = TakeLock();
    for (auto& [tag, exchange] : exchanges_) orphans[tag] = std::move(exchange);
    exchanges_.clear();
  }
  for (auto& [tag, exchange] : orphans) {
    if (exchange->sent) {
      for (const Exchange::Region& region : exchange->regions) region.block->Retire();
    }
    if (!exchange->call->done.raised())
      host_.settle(exchange->call, {error, exchange->sent, false});
  }
}

void Stream::Deliver(const grpc::ByteBuffer& frame) {
  Parse<v1::StreamResponse>(frame, [&](const v1::StreamResponse& response, wire::Chunk& chunk) {
    for (const v1::Reply& reply : response.replies()) {
      Advance(reply.tag(), [&](Exchange& exchange) {
        exchange.replied = true;
        Decode(reply, exchange, host_.memory);
      });
    }
    if (response.chunk_limit() > 0) {
      Lock lock = TakeLock();
      outbox_.SetChunkLimit(response.chunk_limit());
      Flush(lock);
    }
    if (chunk.size() > 0) {
      Advance(response.chunk_tag(),
              [&](Exchange& exchange) { OrThrow(exchange.download.Receive(chunk)); });
    }
  });
}

template <typename Step>
void Stream::Advance(uint64_t tag, Step step) {
  Exchange* exchange = nullptr;
  {
    const Lock lock = TakeLock();
    const auto found = exchanges_.find(tag);
    if (found == exchanges_.end()) return;
    exchange = found->second.get();
  }
  const std::shared_ptr<Call> call = exchange->call;
  if (call->done.raised()) {
    Remove(tag);
    return;
  }
  Attempt attempt;
  try {
    step(*exchange);
    if (exchange->download.missing_bytes() > 0) return;
  } catch (const Error& error) {
    if (error.code() == Code::kUnavailable) Retire();
    attempt.error = error;
  }
  Remove(tag);
  host_.settle(call, std::move(attempt));
}

void Stream::Retire() {
  failed_at_ = Clock::now();
  {
    const Lock lock = TakeLock();
    outbox_.StopPacing();
  }
  HalfClose();
}

std::unique_ptr<Exchange> Stream::Remove(uint64_t tag) {
  const Lock lock = TakeLock();
  std::unique_ptr<Exchange> exchange = std::move(exchanges_.extract(tag).mapped());
  outbox_.Remove(*exchange);
  return exchange;
}

}  // namespace fanfold::internal
