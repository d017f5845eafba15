// The Rounds service: a worker's stream, and the two calls that look into jobs and end them.

#include "base/status.h"
#include "server/rpc/codec/rounds_codec.h"
#include "server/rpc/session.h"
#include "server/rpc/worker_stream.h"

namespace fanfold::server {
namespace {

class WorkerSession final : public Session {
 public:
  WorkerSession(const SessionContext& session_context, RoundsServices& services)
      : Session(session_context, false), services_(services) {}

 private:
  absl::StatusOr<int> Take(const grpc::ByteBuffer& frame, Clock::time_point now) override {
    if (worker_ == nullptr) {
      absl::MutexLock lock(&mutex_);
      worker_ = std::make_unique<WorkerStream>(services_, StreamEvents(), scope_);
    }
    FANFOLD_RETURN_IF_ERROR(CountDenial(worker_->Take(frame, now)));
    return 0;
  }

  // A read fails both at a half-close and when the client has gone, and only a later event tells
  // them apart. So the worker leaves at the next tick, by when that event has come.
  void OnHalfClosed() override { next_deadline_ = Clock::now() + std::chrono::milliseconds(1); }

  Clock::time_point Expire(Clock::time_point /*now*/) override {
    if (worker_ != nullptr) worker_->Leave();
    return Clock::time_point::max();
  }

  void OnWritten() override {
    if (worker_ != nullptr) worker_->OnWritten();
  }

  void OnAbandoned(const absl::Status& why) override {
    if (worker_ != nullptr) worker_->Abandon(why);
  }

  std::optional<absl::Status> Ending(bool half_closed) const override {
    if (worker_ != nullptr) return worker_->ending();
    if (half_closed) return base::Invalid("the stream ended before its join");
    return session_context_.draining
               ? std::optional(absl::UnavailableError("the server is stopping"))
               : std::nullopt;
  }

  size_t unsent() const override { return worker_ != nullptr && worker_->has_frame() ? 1 : 0; }
  absl::StatusOr<grpc::ByteBuffer> NextFrame() override { return worker_->NextFrame(); }
  bool owed_bytes() const override { return worker_ == nullptr; }

  RoundsServices& services_;
  std::unique_ptr<WorkerStream> worker_;  // Null until the first message.
};

// A unary call whose answer may wait, and so is made on the jobs' threads.
template <typename Query, typename Response>
class JobsSession final : public Session {
 public:
  using Answer = absl::Status (*)(const Query&, const Scope&, Jobs&, Response&);

  JobsSession(const SessionContext& session_context, Jobs& jobs, Answer answer)
      : Session(session_context, true), jobs_(jobs), answer_(answer) {}

 private:
  absl::StatusOr<int> Take(const grpc::ByteBuffer& frame, Clock::time_point /*now*/) override {
    wire::Chunk unused;
    FANFOLD_RETURN_IF_ERROR(wire::ParseFrame(frame, query_, unused));
    absl::MutexLock lock(&mutex_);
    working_ = true;
    jobs_.PostBlocking([this, self = shared_from_this()] {
      Response response;
      const absl::Status status = CountDenial(answer_(query_, scope_, jobs_, response));
      absl::MutexLock lock(&mutex_);
      failure_.Update(status);
      reply_ = wire::MakeFrame(response);
      working_ = false;
      Advance();
    });
    return 0;
  }

  size_t unsent() const override { return reply_ ? 1 : 0; }
  absl::StatusOr<grpc::ByteBuffer> NextFrame() override {
    return *std::exchange(reply_, std::nullopt);
  }
  bool working() const override { return working_; }

  Jobs& jobs_;
  const Answer answer_;
  Query query_;
  std::optional<grpc::ByteBuffer> reply_;
  bool working_ = false;
};

absl::Status ListJobs(const v1::ListJobsRequest& query, const Scope& scope, Jobs& jobs,
                      v1::ListJobsResponse& response) {
  FANFOLD_RETURN_IF_ERROR(scope.CheckNamespace(query.name_space()));
  for (const JobReport& report : jobs.Describe(query.name_space(), query.idle(), query.history()))
    WriteJobReport(report, *response.add_jobs());
  return absl::OkStatus();
}

absl::Status AbortJob(const v1::AbortJobRequest& query, const Scope& scope, Jobs& jobs,
                      v1::AbortJobResponse& /*response*/) {
  FANFOLD_RETURN_IF_ERROR(scope.CheckNamespace(query.name_space()));
  FANFOLD_RETURN_IF_ERROR(scope.CheckNotWorker("abort a job"));
  return jobs.Abort({query.name_space(), query.job()}, query.remove_weights());
}

template <typename Query, typename Response>
Handler JobsHandler(const char* method, Jobs& jobs,
                    absl::Status (*answer)(const Query&, const Scope&, Jobs&, Response&)) {
  return {method, [&jobs, answer](const SessionContext& session_context) {
            return std::make_shared<JobsSession<Query, Response>>(session_context, jobs, answer);
          }};
}

}  // namespace

std::vector<Handler> RoundsHandlers(RoundsServices& services) {
  return {{"Join",
           [&services](const SessionContext& session_context) {
             return std::make_shared<WorkerSession>(session_context, services);
           }},
          JobsHandler("ListJobs", services.jobs, ListJobs),
          JobsHandler("AbortJob", services.jobs, AbortJob)};
}

}  // namespace fanfold::server
