// The standard health service. gRPC's implementation would start the callback API's threads.

#include "base/status.h"
#include "grpc/health/v1/health.pb.h"
#include "proto/wire/frame.h"
#include "server/rpc/session.h"

namespace fanfold::server {
namespace {

// Check answers once. Watch answers again when the server starts to drain, and then ends.
class HealthSession final : public Session {
 public:
  HealthSession(const SessionContext& session_context, bool watches)
      : Session(session_context, !watches), watches_(watches) {}

 private:
  using Response = grpc::health::v1::HealthCheckResponse;

  bool needs_token() const override { return false; }

  absl::StatusOr<int> Take(const grpc::ByteBuffer& frame, Clock::time_point /*now*/) override {
    grpc::health::v1::HealthCheckRequest request;
    wire::Chunk unused;
    FANFOLD_RETURN_IF_ERROR(wire::ParseFrame(frame, request, unused));
    const std::string& name = request.service();
    const bool known = name.empty() || name == "fanfold.v1.Runtime" || name == "fanfold.v1.Rounds";
    if (!known && !watches_) return absl::NotFoundError("unknown service");
    absl::MutexLock lock(&mutex_);
    if (known_service_) return base::Invalid("a health call takes one request");
    known_service_ = known;
    return 0;
  }

  Response::ServingStatus CurrentStatus() const {
    if (!*known_service_) return Response::SERVICE_UNKNOWN;
    return session_context_.draining ? Response::NOT_SERVING : Response::SERVING;
  }

  size_t unsent() const override { return known_service_ && sent_ != CurrentStatus() ? 1 : 0; }

  absl::StatusOr<grpc::ByteBuffer> NextFrame() override {
    Response response;
    response.set_status(sent_ = CurrentStatus());
    return wire::MakeFrame(response);
  }

  std::optional<absl::Status> Ending(bool half_closed) const override {
    if (half_closed && !known_service_) return base::Invalid("the call ended before its request");
    if (!watches_ || !session_context_.draining || unsent() > 0) return std::nullopt;
    return absl::UnavailableError("the server is stopping");
  }

  bool owed_bytes() const override { return !known_service_; }

  const bool watches_;
  std::optional<bool> known_service_;  // Empty until the request has arrived.
  Response::ServingStatus sent_ = Response::UNKNOWN;
};

Handler HealthHandler(const char* method, bool watches) {
  return {method, [watches](const SessionContext& session_context) {
            return std::make_shared<HealthSession>(session_context, watches);
          }};
}

}  // namespace

std::vector<Handler> HealthHandlers() {
  return {HealthHandler("Check", /*watches=*/false), HealthHandler("Watch", /*watches=*/true)};
}

}  // namespace fanfold::server
