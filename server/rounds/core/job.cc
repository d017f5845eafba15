#include "server/rounds/core/job.h"

#include <spdlog/spdlog.h>

#include <random>

#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "base/status.h"

namespace fanfold::server {
namespace {

uint64_t NewEpoch() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

std::string DescribeServers(const JobConfig& config) {
  if (config.servers.empty()) return "one server";
  return base::Cat("the servers ",
                   absl::StrJoin(config.servers, ", ",
                                 [](std::string* out, const std::string& server) {
                                   out->append(base::Quote(server));
                                 }),
                   " (this is number ", config.server_index, ")");
}

// A server of a strict job gets only its stripe of each tensor.
void CountCompression(const Contribution& contribution, Metrics& metrics) {
  const int64_t servers = contribution.position.count;
  for (const NamedTensor& item : contribution.items) {
    if (item.encoding != nullptr)
      metrics.CountCompressed(item.layout().byte_count() / servers,
                              item.tensor.byte_count() / servers);
  }
}

}  // namespace

Job::Job(JobContext& context, const JoinParams& first)
    : context_(context),
      key_(first.job),
      config_(first.config),
      epoch_(NewEpoch()),
      members_(config_.world_size) {}

Job::JobLock::~JobLock() {
  job_.Advance();
  std::vector<std::shared_ptr<WorkerChannel>> channels = std::exchange(job_.unflushed_, {});
  job_.mutex_.Unlock();
  for (const std::shared_ptr<WorkerChannel>& channel : channels) channel->Flush();
}

absl::Status Job::CheckConfig(const JoinParams& params) const {
  using T = const JobConfig&;
  const auto differ = [&](const auto& describe) {
    const auto other =
        std::ranges::find_if(members_, [](const Member& m) { return m.channel != nullptr; });
    return Failure(absl::StatusCode::kInvalidArgument,
                   base::Cat(params.rank ? base::Cat("rank ", *params.rank) : "this worker",
                             " joins with ", describe(params.config), ", but rank ",
                             other - members_.begin(), " joined with ", describe(config_)));
  };
  T config = params.config;
  if (config.world_size != config_.world_size)
    return differ([](T t) { return base::Cat("world_size ", t.world_size); });
  if (config.min_workers != config_.min_workers) {
    return differ([](T t) {
      return t.min_workers == 0 ? "no min_workers" : base::Cat("min_workers ", t.min_workers);
    });
  }
  if (config.straggler_wait != config_.straggler_wait) {
    return differ([](T t) {
      return "straggler_wait " + absl::FormatDuration(absl::FromChrono(t.straggler_wait));
    });
  }
  if (config.durable != config_.durable)
    return differ([](T t) { return t.durable ? "durable steps" : "no durable steps"; });
  if (config.servers != config_.servers || config.server_index != config_.server_index)
    return differ(DescribeServers);
  if (params.epoch != 0 && params.epoch != epoch_)
    return Failure(absl::StatusCode::kFailedPrecondition,
                   "it has started afresh, with a new epoch");
  return absl::OkStatus();
}

std::optional<absl::StatusOr<Job::MemberId>> Job::Admit(const JoinParams& params,
                                                        std::shared_ptr<WorkerChannel> channel) {
  const JobLock lock(*this);
  if (over_) return std::nullopt;
  const absl::Status agrees = CheckConfig(params);
  if (closed_ && !(agrees.ok() && params.rank && Awaits(*params.rank))) return std::nullopt;
  const absl::StatusOr<int> rank = agrees.ok() ? ChooseRank(params) : agrees;
  if (!rank.ok()) {
    // If the worker that started the job is refused, no job is left behind.
    over_ = std::ranges::none_of(members_, &Member::seen);
    return rank.status();
  }
  const MemberId member{*rank, channel.get()};
  members_[*rank] = {std::move(channel),    true, false, params.host, params.pid, params.worker_id,
                     params.outlasts_others};
  Channel(*rank).Welcome(*rank, epoch_);
  OnAdmitted(*rank);
  return member;
}

void Job::Contribute(MemberId member, uint64_t tag, absl::StatusOr<Contribution> contribution) {
  if (contribution.ok()) {
    const absl::Status status = CheckSupported(*contribution);
    if (!status.ok()) contribution = status;
  }
  const JobLock lock(*this);
  if (over_ || !IsCurrent(member)) return;
  if (contribution.ok()) {
    context_.timer.WakeBy(contribution->deadline);
    CountCompression(*contribution, metrics());
  }
  OnContribution(member.rank, tag, std::move(contribution));
}

void Job::ReportUpload(MemberId member, uint64_t tag, const absl::Status& status) {
  const JobLock lock(*this);
  if (!status.ok() && !over_ && IsCurrent(member)) OnUploadFailed(member.rank, tag, status);
}

void Job::Resume() { const JobLock lock(*this); }

void Job::Leave(MemberId member) {
  const JobLock lock(*this);
  if (IsCurrent(member)) members_[member.rank].leaving = true;
}

void Job::Lose(MemberId member, const std::string& how) {
  const JobLock lock(*this);
  if (!over_ && IsCurrent(member)) OnLost(member.rank, how);
}

bool Job::Abort(absl::StatusCode code, std::string_view why) {
  const JobLock lock(*this);
  if (over_) return false;
  Stop(Failure(code, why));
  return true;
}

void Job::Tick() {
  const JobLock lock(*this);
  if (!over_) OnTick();
}

std::optional<JobReport> Job::Report() const {
  absl::MutexLock lock(&mutex_);
  if (over_) return std::nullopt;
  JobReport report{key_, epoch_,       config_.world_size, config_.min_workers,
                   {},   OpenRounds(), completed_rounds_};
  report.durable = config_.durable;
  if (closed_ && report.open_rounds.empty()) return std::nullopt;
  for (int rank = 0; rank < config_.world_size; ++rank) {
    const Member& member = members_[rank];
    if (member.seen)
      report.workers.push_back({rank, member.host, member.pid, member.channel != nullptr});
  }
  return report;
}

WorkerChannel& Job::Channel(int rank) {
  FlushLater(rank);
  return *members_[rank].channel;
}

void Job::FlushLater(int rank) {
  const std::shared_ptr<WorkerChannel>& channel = members_[rank].channel;
  if (unflushed_.empty() || unflushed_.back() != channel) unflushed_.push_back(channel);
}

std::function<void()> Job::ResumeCallback() {
  return [weak = weak_from_this()] {
    if (const std::shared_ptr<Job> job = weak.lock()) job->Resume();
  };
}

void Job::Dismiss(int rank, absl::Status status) {
  if (members_[rank].channel == nullptr) return;
  Channel(rank).End(std::move(status));
  members_[rank].channel = nullptr;
  members_[rank].leaving = false;
}

void Job::DismissAll(const absl::Status& status) {
  for (int rank = 0; rank < config_.world_size; ++rank) Dismiss(rank, status);
}

absl::Status Job::Failure(absl::StatusCode code, std::string_view message) const {
  return {code, base::Cat("job ", base::Quote(key_.name), ": ", message)};
}

void Job::Log(const absl::Status& failure) { spdlog::warn("{}", std::string(failure.message())); }

std::string Job::NameWorker(int rank) const {
  const Member& member = members_[rank];
  if (member.host.empty()) return base::Cat("rank ", rank);
  return base::Cat("rank ", rank, " (host ", base::Quote(member.host), ", pid ", member.pid, ")");
}

}  // namespace fanfold::server
