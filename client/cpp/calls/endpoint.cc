#include "client/cpp/calls/endpoint.h"

#include "client/cpp/fail.h"

namespace fanfold::internal {

// A channel that has failed waits ever longer before it dials again; a new one does not.
const std::shared_ptr<grpc::Channel>& Endpoint::Channel() {
  if (!channel_ || channel_->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE) {
    channel_ = factory_.Dial();
  }
  return channel_;
}

// With a new socket, a restarted server is sent the regions again.
const std::shared_ptr<RegionSocket>& Endpoint::Regions() {
  if (shares_memory() && (!regions_ || regions_->Broken())) {
    regions_ = std::make_shared<RegionSocket>(factory_.path() + ".shm", options_.connect_timeout);
  }
  return regions_;
}

void Endpoint::Start(const std::shared_ptr<BidiCall>& bidi_call) {
  if (closed_) throw ClosedError();
  std::erase_if(bidi_calls_, [](const auto& other) { return other.expired(); });
  bidi_calls_.push_back(bidi_call);
  bidi_call->Start({&factory_, Channel(), Regions()});
}

void Endpoint::Open(const std::shared_ptr<BidiCall>& bidi_call) {
  const std::lock_guard lock(mutex_);
  Start(bidi_call);
}

std::shared_ptr<CallStream> Endpoint::OpenStream(const CallStream::Shared& shared) {
  std::shared_ptr<CallStream> old;
  const std::lock_guard lock(mutex_);
  if (stream_ && !stream_->failed()) return stream_;
  if (stream_) {
    failed_at_ = stream_->failed_at();
    // A stopping server keeps its old connections open, but a new connection may reach its
    // successor.
    channel_.reset();
    regions_.reset();
  }
  auto stream = std::make_shared<CallStream>(
      shared, shares_memory() ? std::make_unique<CallSocket>(Regions(), factory_.authorization())
                              : nullptr);
  Start(stream);
  stream->lanes().StopWaitingAt(Clock::now() + kLanePatience);
  old = std::exchange(stream_, stream);
  return stream;
}

Clock::time_point Endpoint::failed_at() {
  const std::lock_guard lock(mutex_);
  return stream_ ? std::max(failed_at_, stream_->failed_at()) : failed_at_;
}

std::string Endpoint::CallUnary(const std::string& method, const std::string& request,
                                Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  if (closed_) throw ClosedError();
  grpc::GenericStub stub(Channel());
  lock.unlock();

  grpc::ClientContext context;
  context.set_deadline(ToTimespec(deadline));
  factory_.Authorize(context);
  grpc::CompletionQueue queue;
  const grpc::Slice request_bytes(request);
  const auto call = stub.PrepareUnaryCall(&context, method, {&request_bytes, 1}, &queue);
  call->StartCall();
  grpc::ByteBuffer response;
  grpc::Status status;
  call->Finish(&response, &status, nullptr);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);

  if (!status.ok()) throw factory_.Explain(method, status, false);
  grpc::Slice whole;
  response.DumpToSingleSlice(&whole);
  return {whole.begin(), whole.end()};
}

void Endpoint::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const std::shared_ptr<CallStream> stream = std::move(stream_);
  const auto bidi_calls = std::move(bidi_calls_);
  channel_.reset();
  regions_.reset();
  lock.unlock();
  for (const auto& weak : bidi_calls) {
    if (const auto bidi_call = weak.lock()) bidi_call->Close();
  }
}

}  // namespace fanfold::internal
