#include "client/cpp/endpoint.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <sys/un.h>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "client/cpp/fail.h"
#include "proto/wire/transport.h"

namespace fanfold::internal {
namespace {

// The path of a unix: target, or "" for another kind. gRPC itself would take a missing port as 443
// and a URL as a host name, and report either as a failure to connect.
std::string CheckTarget(const std::string& target) {
  absl::string_view rest = target;
  if (absl::ConsumePrefix(&rest, "unix:")) {
    if (absl::StartsWith(rest, "///")) rest.remove_prefix(2);
    if (rest.empty() || rest.size() >= sizeof(sockaddr_un::sun_path)) {
      FailInvalid("the path of the target ", base::Quote(target), " must have 1 to ",
                  sizeof(sockaddr_un::sun_path) - 1, " bytes");
    }
    return {rest.begin(), rest.end()};
  }
  const size_t colon = target.rfind(':');
  int port = 0;
  if (colon == std::string::npos || colon == 0 || absl::StartsWith(target, "http://") ||
      absl::StartsWith(target, "https://") || !absl::SimpleAtoi(target.substr(colon + 1), &port) ||
      port < 1 || port > 65535) {
    FailInvalid("the target ", base::Quote(target), " is not HOST:PORT or unix:PATH");
  }
  return "";
}

}  // namespace

Endpoint::Endpoint(std::string target, const ClientOptions& options)
    : target_(std::move(target)), options_(options) {
  const std::string path = CheckTarget(target_);
  if (!path.empty() && options.shared_memory) region_path_ = path + ".shm";
}

// A channel that has failed waits ever longer before it dials again; a new one does not.
const std::shared_ptr<grpc::Channel>& Endpoint::Channel() {
  if (channel_ && channel_->GetState(false) != GRPC_CHANNEL_TRANSIENT_FAILURE) return channel_;
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : wire::ChannelSettings()) arguments.SetInt(name, value);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Despite their names, the larger of these is the time allowed for an attempt to connect.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS,
                   std::clamp<int64_t>(options_.connect_timeout.count(), 100, INT32_MAX));
  channel_ = grpc::CreateCustomChannel(target_, grpc::InsecureChannelCredentials(), arguments);
  return channel_;
}

std::shared_ptr<Stream> Endpoint::OpenStream(const Stream::Host& host) {
  std::shared_ptr<Stream> old;
  const std::lock_guard lock(mutex_);
  if (closed_) Fail(Code::kCancelled, "the client was closed");
  if (stream_ && !stream_->ended()) return stream_;
  if (stream_) failed_at_ = stream_->failed_at();
  // Regions belong to a stream, so that a restarted server is sent them again.
  auto regions = shares_memory()
                     ? std::make_shared<RegionSocket>(region_path_, options_.connect_timeout)
                     : nullptr;
  old = std::exchange(stream_, std::make_shared<Stream>(host, target_, std::move(regions)));
  stream_->Start(Channel());
  return stream_;
}

Clock::time_point Endpoint::failed_at() {
  const std::lock_guard lock(mutex_);
  return stream_ ? std::max(failed_at_, stream_->failed_at()) : failed_at_;
}

std::string Endpoint::Ask(const std::string& method, const std::string& request,
                          Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  grpc::GenericStub stub(Channel());
  lock.unlock();

  grpc::ClientContext context;
  context.set_deadline(ToTimespec(deadline));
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

  if (status.error_code() == grpc::UNAVAILABLE || status.error_code() == grpc::DEADLINE_EXCEEDED) {
    throw TransportError(target_, status, false);
  }
  if (status.error_code() == grpc::UNIMPLEMENTED) {
    Fail(Code::kUnimplemented, "the server at ", target_, " does not offer ", method);
  }
  if (!status.ok()) Fail(CodeFromWire(status.error_code()), status.error_message());
  grpc::Slice whole;
  response.DumpToSingleSlice(&whole);
  return {whole.begin(), whole.end()};
}

void Endpoint::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const std::shared_ptr<Stream> stream = std::move(stream_);
  channel_.reset();
  lock.unlock();
  if (stream) stream->Close();
}

}  // namespace fanfold::internal
