// The Client's verbs that are unary calls.

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "client/cpp/calls/dispatcher.h"
#include "client/cpp/calls/utf8.h"
#include "fanfold/client.h"
#include "fanfold/v1/rounds.pb.h"

namespace fanfold {
namespace {

using Micros = std::chrono::microseconds;

std::optional<double> IfGiven(bool given, double value) {
  return given ? std::optional(value) : std::nullopt;
}

JobInfo::PastRound DecodePastRound(const v1::ListJobsResponse::PastRound& past) {
  JobInfo::PastRound round{past.kind_name(), past.fragment(), past.key(),
                           std::chrono::system_clock::time_point(Micros(past.end_unix_micros())),
                           Micros(past.duration_micros())};
  for (const auto& entry : past.entries()) {
    round.entries.push_back({entry.rank(), entry.outcome(), Micros(entry.lateness_micros()),
                             IfGiven(entry.has_norm(), entry.norm())});
  }
  return round;
}

JobInfo DecodeJob(const v1::ListJobsResponse::Job& job, const std::string& target) {
  JobInfo info{.name = job.name(),
               .target = target,
               .epoch = job.epoch(),
               .world_size = job.world_size(),
               .min_workers = job.min_workers(),
               .completed_rounds = job.completed_rounds(),
               .idle = job.idle(),
               .durable = job.durable()};
  for (const auto& worker : job.workers()) {
    info.workers.push_back({worker.rank(), worker.host(), worker.pid(), worker.connected(),
                            worker.counted(), worker.missed(), worker.refused(), worker.clipped(),
                            worker.bytes(), Micros(worker.lateness_micros()),
                            IfGiven(worker.has_norm(), worker.norm()),
                            IfGiven(worker.has_norm_ratio(), worker.norm_ratio())});
  }
  for (const auto& round : job.open_rounds()) {
    const std::string& kind =
        round.kind_name().empty() ? v1::Contribution::Kind_Name(round.kind()) : round.kind_name();
    info.open_rounds.push_back({round.key(),
                                absl::AsciiStrToLower(absl::StripPrefix(kind, "KIND_")),
                                Micros(round.age_micros()), internal::ToVector(round.arrived()),
                                internal::ToVector(round.missing()), round.fragment()});
  }
  for (const auto& fragment : job.fragments()) info.steps[fragment.name()] = fragment.step();
  for (const auto& past : job.history()) info.history.push_back(DecodePastRound(past));
  return info;
}

}  // namespace

std::vector<Resident> Client::List(const CallOptions& options) {
  std::vector<Resident> all;
  v1::ListRequest request;
  request.set_name_space(dispatcher_->options().name_space);
  v1::ListResponse page;
  do {
    if (!all.empty()) request.set_after(all.back().name);
    internal::ParseResponse(
        dispatcher_->CallUnary("/fanfold.v1.Runtime/List", request.SerializeAsString(), options),
        page);
    for (const auto& info : page.tensors()) all.push_back(internal::DecodeResident(info));
  } while (page.more() && !page.tensors().empty());
  return all;
}

CheckpointInfo Client::Checkpoint(const CallOptions& options) {
  v1::CheckpointResponse response;
  internal::ParseResponse(dispatcher_->CallUnary("/fanfold.v1.Runtime/Checkpoint", "", options),
                          response);
  return {response.tensors(), response.bytes()};
}

ServerInfo Client::Info(const CallOptions& options) {
  const internal::Clock::time_point deadline = internal::DeadlineAfter(options.timeout);
  v1::InfoResponse response;
  internal::ParseResponse(dispatcher_->CallUnary("/fanfold.v1.Runtime/Info", "", options),
                          response);
  const auto& limits = response.limits();
  ServerInfo info{.version = response.version(),
                  .device = response.device(),
                  .instruction_set = response.instruction_set(),
                  .threads = response.threads(),
                  .dtypes = internal::ToVector(response.dtypes()),
                  .features = internal::ToVector(response.features()),
                  .limits = {limits.max_message_bytes(), limits.memory_limit_bytes(),
                             limits.max_rank(), limits.max_nodes(), limits.max_name_bytes(),
                             limits.max_batch_size(), limits.max_queue_size()}};
  for (const auto& op : response.ops()) {
    info.ops.push_back({op.name(), op.kind(), internal::ToVector(op.operands()),
                        internal::ToVector(op.attributes()), op.results()});
  }
  if (dispatcher_->endpoints()[0].shares_memory() &&
      std::ranges::count(info.features, "shared_memory") > 0) {
    info.path = "shared_memory";
  } else {
    info.why_no_lanes = dispatcher_->AwaitLanes(deadline);
    info.path = info.why_no_lanes.empty() ? "lanes" : "chunks";
  }
  return info;
}

// A HealthCheckResponse has one field, `status = 1`, and SERVING is 1.
bool Client::Health(const CallOptions& options) {
  return dispatcher_->CallUnary("/grpc.health.v1.Health/Check", "", options)
      .starts_with("\x08\x01");
}

std::vector<JobInfo> Client::Jobs(const CallOptions& options) {
  return ListJobs({.timeout = options.timeout});
}

std::vector<JobInfo> Client::ListJobs(const ListJobsOptions& options) {
  v1::ListJobsRequest request;
  request.set_idle(options.idle);
  request.set_history(options.history);
  request.set_name_space(dispatcher_->options().name_space);
  std::vector<JobInfo> jobs;
  for (size_t i = 0; i < dispatcher_->endpoints().size(); ++i) {
    v1::ListJobsResponse response;
    internal::ParseResponse(
        dispatcher_->CallUnary("/fanfold.v1.Rounds/ListJobs", request.SerializeAsString(),
                               {.timeout = options.timeout}, i),
        response);
    for (const auto& job : response.jobs()) {
      jobs.push_back(DecodeJob(job, dispatcher_->endpoints()[i].target()));
    }
  }
  return jobs;
}

void Client::Abort(const std::string& job, const AbortOptions& options) {
  internal::RequireUtf8(job, "the job's name");
  v1::AbortJobRequest request;
  request.set_name_space(dispatcher_->options().name_space);
  request.set_job(job);
  request.set_remove_weights(options.remove_weights);
  // Workers pass an abort on to their other servers, which may then no longer know the job.
  bool found = false;
  std::optional<Error> failure, not_found;
  for (size_t i = 0; i < dispatcher_->endpoints().size(); ++i) {
    try {
      dispatcher_->CallUnary("/fanfold.v1.Rounds/AbortJob", request.SerializeAsString(),
                             {.timeout = options.timeout}, i);
      found = true;
    } catch (const Error& error) {
      std::optional<Error>& first = error.code() == Code::kNotFound ? not_found : failure;
      if (!first) first = error;
    }
  }
  if (failure) throw Error(*failure);
  if (!found) throw Error(*not_found);
}

}  // namespace fanfold
