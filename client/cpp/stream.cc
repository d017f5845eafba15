#include "client/cpp/stream.h"

#include <map>

#include "client/cpp/fail.h"

namespace fanfold::internal {

Error TransportError(const std::string& target, const grpc::Status& status, bool connected) {
  const std::string& detail = status.error_message();
  switch (status.error_code()) {
    case grpc::OK:
    case grpc::CANCELLED:
    case grpc::UNKNOWN:
    case grpc::UNAVAILABLE:
      return {Code::kUnavailable,
              base::Cat(connected ? "lost the connection to " : "no Fanfold server answers at ",
                        target, detail.empty() ? "" : base::Cat(" (", detail, ")"))};
    default:
      return {CodeFromWire(status.error_code()), base::Cat(target, ": ", detail)};
  }
}

Stream::Stream(const Host& host, std::string target, std::shared_ptr<RegionSocket> regions)
    : host_(host),
      target_(std::move(target)),
      regions_(std::move(regions)),
      on_started_([this](bool ok) { OnStarted(ok); }),
      on_written_([this](bool) { OnWritten(); }),
      on_read_([this](bool ok) { OnRead(ok); }),
      // The stream, with this function in it, must not be destroyed from inside the function.
      on_finished_(
          [this](bool) { host_.loop.Post([self = std::move(self_)] { self->OnFinished(); }); }),
      outbox_(host.calls_per_message),
      arena_block_(size_t{64} << 10) {}

void Stream::Start(const std::shared_ptr<grpc::Channel>& channel) {
  self_ = shared_from_this();
  call_ = grpc::GenericStub(channel).PrepareCall(&context_, "/fanfold.v1.Runtime/Stream",
                                                 host_.loop.queue());
  call_->StartCall(&on_started_);
}

bool Stream::Send(std::unique_ptr<Exchange> exchange) {
  Lock lock(mutex_);
  if (ended()) return false;
  outbox_.Add(*exchange);
  const uint64_t tag = exchange->tag;
  exchanges_.emplace(tag, std::move(exchange));
  if (!host_.loop.OnDriver() || outbox_.full()) {
    Flush(lock);
  } else if (!std::exchange(flush_posted_, true)) {
    // The other callbacks of this event may submit too, and their calls share the message.
    host_.loop.Post([self = shared_from_this()] {
      Lock posted_lock(self->mutex_);
      self->flush_posted_ = false;
      self->Flush(posted_lock);
    });
  }
  return true;
}

bool Stream::Cancel(uint64_t tag) {
  Lock lock(mutex_);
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

void Stream::Close() {
  context_.TryCancel();
  Listen();
  host_.loop.Await(finished_);
}

void Stream::Flush(Lock& lock) {
  if (!connected() || writing_ || outbox_.empty()) return;
  writing_ = true;
  const grpc::ByteBuffer message = outbox_.NextMessage();
  lock.unlock();
  call_->Write(message, &on_written_);
  Listen();
}

void Stream::Listen() {
  Lock lock(mutex_);
  if (!connected() || std::exchange(reading_, true)) return;
  lock.unlock();
  call_->Read(&incoming_, &on_read_);
}

// A read that starts after a message has arrived makes gRPC send a window update by itself, which
// costs about as much as a request. After a write, the update has gone along with that. So the read
// waits for the next write where it can: with no reply owed, it only serves to see the stream end.
void Stream::ListenSoon() {
  const Lock lock(mutex_);
  if (reading_) return;
  if (!exchanges_.empty()) return host_.loop.Post([self = shared_from_this()] { self->Listen(); });
  if (std::exchange(listen_deferred_, true)) return;
  host_.loop.Defer([self = shared_from_this()] {
    self->listen_deferred_ = false;
    self->Listen();
  });
}

void Stream::OnStarted(bool ok) {
  was_connected_ = ok;
  Lock lock(mutex_);
  if (!ok) return Break(lock);
  state_ = State::kOpen;
  lock.unlock();
  Listen();
  lock.lock();
  Flush(lock);
}

// A failed write needs no handling of its own, because the read fails too.
void Stream::OnWritten() {
  Lock lock(mutex_);
  writing_ = false;
  if (state_ == State::kBroken) return Break(lock);
  Flush(lock);
}

void Stream::OnRead(bool ok) {
  grpc::ByteBuffer frame;
  frame.Swap(&incoming_);
  Lock lock(mutex_);
  if (!ok) return Break(lock);
  reading_ = false;
  lock.unlock();
  Deliver(frame);
  ListenSoon();
}

void Stream::Break(Lock& lock) {
  state_ = State::kBroken;
  if (writing_) return;
  lock.unlock();
  call_->Finish(&status_, &on_finished_);
}

void Stream::OnFinished() {
  failed_at_ = Clock::now();
  // By tag, so that calls which are sent again keep their order.
  std::map<uint64_t, std::unique_ptr<Exchange>> orphans;
  {
    const Lock lock(mutex_);
    state_ = State::kEnded;
    for (auto& [tag, exchange] : exchanges_) orphans[tag] = std::move(exchange);
    exchanges_.clear();
  }
  const Error error = protocol_error_.value_or(TransportError(target_, status_, was_connected_));
  for (auto& [tag, exchange] : orphans) {
    if (exchange->sent) {
      for (const Exchange::Region& region : exchange->regions) region.block->Retire();
    }
    if (!exchange->call->done.raised())
      host_.settle(exchange->call, {error, exchange->sent, false});
  }
  host_.loop.Expect();
  host_.loop.Raise(finished_);
}

void Stream::Deliver(const grpc::ByteBuffer& frame) {
  google::protobuf::Arena arena(arena_block_.data(), arena_block_.size());
  auto& response = *google::protobuf::Arena::CreateMessage<v1::StreamResponse>(&arena);
  if (!wire::ParseFrame(frame, response, chunk_).ok()) {
    protocol_error_.emplace(Code::kInternal, target_ + " sent a message that is not Fanfold's");
    return context_.TryCancel();
  }
  for (const v1::Reply& reply : response.replies()) {
    Advance(reply.tag(), [&](Exchange& exchange) {
      exchange.replied = true;
      Decode(reply, exchange, host_.memory);
    });
  }
  if (chunk_.size() > 0) {
    Advance(response.chunk_tag(),
            [&](Exchange& exchange) { OrThrow(exchange.download.Receive(chunk_)); });
  }
}

template <typename Step>
void Stream::Advance(uint64_t tag, Step step) {
  Exchange* exchange = nullptr;
  {
    const Lock lock(mutex_);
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
    if (error.code() == Code::kUnavailable) failed_at_ = Clock::now();
    attempt.error = error;
  }
  Remove(tag);
  host_.settle(call, std::move(attempt));
}

std::unique_ptr<Exchange> Stream::Remove(uint64_t tag) {
  const Lock lock(mutex_);
  std::unique_ptr<Exchange> exchange = std::move(exchanges_.extract(tag).mapped());
  outbox_.Remove(*exchange);
  return exchange;
}

}  // namespace fanfold::internal
