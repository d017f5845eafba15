// The standard health service. gRPC's own would start the callback API's polling threads.

#ifndef FANFOLD_SERVER_RPC_HEALTH_SERVICE_H_
#define FANFOLD_SERVER_RPC_HEALTH_SERVICE_H_

#include <atomic>
#include <thread>

#include "grpc/health/v1/health.grpc.pb.h"

namespace fanfold::server {

class HealthService final : public grpc::health::v1::Health::Service {
 public:
  explicit HealthService(const std::atomic<bool>& draining) : draining_(draining) {}

 private:
  using Query = grpc::health::v1::HealthCheckRequest;
  using Answer = grpc::health::v1::HealthCheckResponse;

  Answer::ServingStatus StatusOf(const Query& query) const {
    if (!query.service().empty() && query.service() != "fanfold.v1.Runtime" &&
        query.service() != "fanfold.v1.Rounds")
      return Answer::SERVICE_UNKNOWN;
    return draining_ ? Answer::NOT_SERVING : Answer::SERVING;
  }

  grpc::Status Check(grpc::ServerContext* /*context*/, const Query* query,
                     Answer* answer) override {
    answer->set_status(StatusOf(*query));
    return answer->status() == Answer::SERVICE_UNKNOWN
               ? grpc::Status(grpc::NOT_FOUND, "unknown service")
               : grpc::Status::OK;
  }

  // The status changes only once, when the server stops.
  grpc::Status Watch(grpc::ServerContext* context, const Query* query,
                     grpc::ServerWriter<Answer>* writer) override {
    Answer answer;
    answer.set_status(StatusOf(*query));
    writer->Write(answer);
    while (!draining_ && !context->IsCancelled())
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    if (answer.status() != StatusOf(*query)) {
      answer.set_status(StatusOf(*query));
      writer->Write(answer);
    }
    return {grpc::UNAVAILABLE, "the server is stopping"};
  }

  const std::atomic<bool>& draining_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_HEALTH_SERVICE_H_
