#include "client/cpp/transport/bidi_call.h"

namespace fanfold::internal {

BidiCall::BidiCall(EventLoop& loop, const char* method, const StreamLanes::Settings& lanes)
    : loop_(loop),
      method_(method),
      lanes_(std::make_shared<StreamLanes>(loop, *this, lanes)),
      on_started_([this](bool ok) { OnStarted(ok); }),
      on_written_([this](bool) { OnWritten(); }),
      on_read_([this](bool ok) { OnRead(ok); }),
      // Dropping self_ here could destroy this function while it runs, so a task does that.
      on_finished_([this](bool) { loop_.Post([self = std::move(self_)] { self->OnFinished(); }); }),
      arena_block_(size_t{64} << 10) {}

void BidiCall::Start(Connection connection) {
  self_ = shared_from_this();
  factory_ = connection.factory;
  regions_ = std::move(connection.regions);
  factory_->Authorize(context_);
  lanes_->Start(*factory_);
  channel_ = std::move(connection.channel);
  call_ = grpc::GenericStub(channel_).PrepareCall(&context_, method_, loop_.queue());
  call_->StartCall(&on_started_);
}

void BidiCall::CancelCall() {
  cancelled_ = true;
  context_.TryCancel();
  StartRead();
}

void BidiCall::Abort(const Error& error) {
  if (!connected() || abort_error_) return;
  abort_error_ = error;
  CancelCall();
}

void BidiCall::Close() {
  CancelCall();
  loop_.Await(finished_);
}

void BidiCall::HalfClose() {
  Lock lock(mutex_);
  if (side_ == Side::kOpen) side_ = Side::kClosing;
  Flush(lock);
}

void BidiCall::Flush(Lock& lock) {
  if (!connected() || writing_ || side_ == Side::kClosed) return;
  if (HasMessage()) {
    writing_ = true;
    const grpc::ByteBuffer message = NextMessage();
    lock.unlock();
    call_->Write(message, &on_written_);
    StartRead();
  } else if (side_ == Side::kClosing) {
    writing_ = true;
    side_ = Side::kClosed;
    lock.unlock();
    call_->WritesDone(&on_written_);
    StartRead();
  }
}

void BidiCall::StartRead() {
  Lock lock(mutex_);
  if (!connected() || std::exchange(reading_, true)) return;
  lock.unlock();
  call_->Read(&incoming_, &on_read_);
}

// Starting a read after a message has arrived makes gRPC send a window update in a packet of its
// own, which costs about as much as a request. If a write comes first, the update goes with it. So
// while the server owes no reply, the read waits for the next write: its only use until then is to
// notice the end of the call. After a cancellation, Close may be waiting for just that.
void BidiCall::StartReadSoon() {
  const Lock lock(mutex_);
  if (reading_) return;
  if (ExpectsMessage() || cancelled_ || side_ != Side::kOpen) {
    return loop_.Post([self = shared_from_this()] { self->StartRead(); });
  }
  if (std::exchange(read_deferred_, true)) return;
  loop_.Defer([self = shared_from_this()] {
    self->read_deferred_ = false;
    self->StartRead();
  });
}

void BidiCall::OnStarted(bool ok) {
  was_connected_ = ok;
  Lock lock(mutex_);
  if (!ok) return Break(lock);
  state_ = State::kOpen;
  lock.unlock();
  StartRead();
  lock.lock();
  Flush(lock);
}

// A failed write needs no handling of its own, because the read fails too.
void BidiCall::OnWritten() {
  Lock lock(mutex_);
  writing_ = false;
  if (state_ == State::kBroken) return Break(lock);
  Flush(lock);
}

void BidiCall::OnRead(bool ok) {
  grpc::ByteBuffer frame;
  frame.Swap(&incoming_);
  Lock lock(mutex_);
  if (!ok) return Break(lock);
  reading_ = false;
  lock.unlock();
  try {
    if (!abort_error_) Deliver(frame);
  } catch (const Error& error) {
    return Abort(error);
  }
  StartReadSoon();
}

void BidiCall::Break(Lock& lock) {
  state_ = State::kBroken;
  if (writing_) return;
  lock.unlock();
  call_->Finish(&status_, &on_finished_);
}

void BidiCall::OnFinished() {
  {
    const Lock lock(mutex_);
    state_ = State::kEnded;
  }
  // A Fanfold server never ends a stream with INTERNAL or DEADLINE_EXCEEDED. gRPC gives those codes
  // when a proxy has reset the stream or timed it out.
  if (status_.error_code() == grpc::INTERNAL || status_.error_code() == grpc::DEADLINE_EXCEEDED)
    status_ = {grpc::UNAVAILABLE, status_.error_message()};
  lanes_->Close();
  OnEnded(abort_error_.value_or(factory_->Explain(method_, status_, was_connected_)));
  loop_.Expect();
  loop_.Raise(finished_);
}

}  // namespace fanfold::internal
