#include "server/rounds/jobs.h"

#include <spdlog/spdlog.h>

#include "base/status.h"
#include "server/rounds/elastic/elastic_job.h"
#include "server/rounds/strict/strict_job.h"
#include "server/rounds/weights/names.h"
#include "server/rounds/weights/weights.h"

namespace fanfold::server {
namespace {

constexpr size_t kMaxJobNameBytes = 256;
constexpr size_t kMaxHostBytes = 256;
constexpr size_t kMaxServers = 256;
constexpr size_t kMaxIdleHistories = 256;

absl::Status CheckJobName(const Key& job) {
  if (job.name.empty()) return base::Invalid("a job's name cannot be empty");
  if (job.name.size() <= kMaxJobNameBytes && job.name_space.size() <= kMaxNameBytes)
    return absl::OkStatus();
  return base::Invalid("a job's name is limited to ", kMaxJobNameBytes,
                       " bytes, and its namespace to ", kMaxNameBytes);
}

}  // namespace

absl::Status CheckJoinParams(const JoinParams& params) {
  const JobConfig& config = params.config;
  FANFOLD_RETURN_IF_ERROR(CheckJobName(params.job));
  if (config.world_size < 1 || config.world_size > kMaxWorldSize)
    return base::Invalid("world_size ", config.world_size, " is not from 1 to ", kMaxWorldSize);
  if (config.min_workers < 0 || config.min_workers > config.world_size)
    return base::Invalid("min_workers ", config.min_workers, " is not from 1 to the world_size of ",
                         config.world_size);
  if (config.straggler_wait.count() < 0) return base::Invalid("straggler_wait is negative");
  if (config.durable && !config.elastic())
    return base::Invalid("durable is for an elastic job; give min_workers too");
  if (!params.rank && config.min_workers == 0)
    return base::Invalid("a strict job needs each worker's rank");
  if (const int rank = params.rank.value_or(0); rank < 0 || rank >= config.world_size)
    return base::Invalid("rank ", rank, " is not from 0 to ", config.world_size - 1);
  const auto too_long = [](const std::string& text) { return text.size() > kMaxHostBytes; };
  if (config.servers.size() > kMaxServers || std::ranges::any_of(config.servers, too_long) ||
      too_long(params.host)) {
    return base::Invalid("a job may list ", kMaxServers,
                         " servers, and a host or address may take ", kMaxHostBytes, " bytes");
  }
  if (config.server_index < 0 || config.server_index >= config.server_count())
    return base::Invalid("server_index ", config.server_index, " is not in the list of servers");
  return absl::OkStatus();
}

Jobs::Jobs(const Parts& parts, std::unique_ptr<Executor> executor, std::unique_ptr<Timer> timer)
    : timer_(std::move(timer)),
      executor_(std::move(executor)),
      context_{parts.pool, parts.store, parts.resident_memory, parts.checkpointer, parts.metrics,
               *executor_, *timer_,     parts.spill_directory} {
  timer_->Start([this] { Tick(); });
}

// A tick may post work, and work may set the timer. Both use the context and the jobs.
Jobs::~Jobs() {
  timer_->Stop();
  executor_->Finish();
}

absl::StatusOr<Jobs::Membership> Jobs::Join(const JoinParams& params,
                                            const std::shared_ptr<WorkerChannel>& channel) {
  if (params.config.durable && context_.checkpointer == nullptr)
    return absl::FailedPreconditionError("a durable job needs a server with --state-dir");
  // The newest job of the name is asked first. If it is over or closed, a new one takes the name.
  for (std::shared_ptr<Job> job;;) {
    {
      absl::MutexLock lock(&mutex_);
      auto [named, end] = jobs_.equal_range(params.job);
      if (named != end && std::prev(end)->second != job) {
        job = std::prev(end)->second;
      } else if (context_.draining) {
        return absl::UnavailableError("the server is stopping");
      } else {
        while (named != end) named = named->second->over() ? jobs_.erase(named) : std::next(named);
        job = params.config.elastic() ? MakeElasticJob(context_, params, HistoryFor(params.job))
                                      : MakeStrictJob(context_, params);
        jobs_.emplace(params.job, job);
        // Under the lock, so that no other worker finds the job before its first member is in.
        FANFOLD_ASSIGN_OR_RETURN(const Job::MemberId id, *job->Admit(params, channel));
        return Membership{job, id};
      }
    }
    if (const auto id = job->Admit(params, channel)) {
      FANFOLD_RETURN_IF_ERROR(id->status());
      return Membership{job, **id};
    }
  }
}

std::shared_ptr<JobHistory> Jobs::HistoryFor(const Key& job) {
  std::multimap<absl::Time, Key> idle;
  std::erase_if(histories_, [&](const auto& entry) {
    const auto& [key, history] = entry;
    const auto [named, end] = jobs_.equal_range(key);
    if (named != end && !std::prev(end)->second->over()) return false;
    if (!history->has_weights()) return true;
    if (key != job) idle.emplace(history->last_join(), key);
    return false;
  });
  while (idle.size() > kMaxIdleHistories) histories_.erase(idle.extract(idle.begin()).mapped());
  std::shared_ptr<JobHistory>& history = histories_[job];
  if (history == nullptr) history = std::make_shared<JobHistory>();
  return history;
}

std::vector<std::shared_ptr<Job>> Jobs::All() const {
  absl::MutexLock lock(&mutex_);
  std::vector<std::shared_ptr<Job>> all;
  all.reserve(jobs_.size());
  for (const auto& [key, job] : jobs_) all.push_back(job);
  return all;
}

std::vector<JobReport> Jobs::Report() const {
  std::vector<JobReport> reports;
  for (const std::shared_ptr<Job>& job : All()) {
    if (std::optional<JobReport> report = job->Report()) reports.push_back(*std::move(report));
  }
  return reports;
}

std::vector<JobReport> Jobs::Describe(const std::string& name_space, bool idle,
                                      bool history) const {
  std::vector<JobReport> reports = Report();
  std::erase_if(reports, [&](const JobReport& job) { return job.job.name_space != name_space; });
  auto steps = FindSteps(context_.store, name_space);
  for (JobReport& report : reports) {
    if (report.min_workers == 0) continue;
    if (auto own = steps.extract(report.job.name)) report.steps = std::move(own.mapped());
  }
  for (auto& [name, own] : steps) {
    if (idle) reports.push_back({.job = {name_space, name}, .idle = true, .steps = std::move(own)});
  }
  std::ranges::stable_sort(reports, {}, &JobReport::job);

  const absl::MutexLock lock(&mutex_);
  for (JobReport& report : reports) {
    const auto found = histories_.find(report.job);
    if (found != histories_.end() && (report.idle || report.min_workers > 0))
      found->second->AddTo(report, history);
  }
  return reports;
}

absl::Status Jobs::Abort(const Key& job, bool remove_weights) {
  FANFOLD_RETURN_IF_ERROR(CheckJobName(job));
  std::vector<std::shared_ptr<Job>> found;
  {
    absl::MutexLock lock(&mutex_);
    for (auto [named, end] = jobs_.equal_range(job); named != end; ++named)
      found.push_back(named->second);
  }
  bool aborted = false;
  for (const std::shared_ptr<Job>& named : found)
    aborted |= named->Abort(absl::StatusCode::kAborted, "it was aborted on request");
  const absl::StatusOr<bool> outcome = remove_weights ? RemoveWeights(context_, job) : false;
  const bool removed = outcome.value_or(true);
  if (const absl::MutexLock lock(&mutex_); removed) histories_.erase(job);
  FANFOLD_RETURN_IF_ERROR(outcome.status());
  if (aborted || removed) return absl::OkStatus();
  return absl::NotFoundError(
      base::Cat("there is no job ", base::Quote(job.name),
                job.name_space.empty() ? "" : " in namespace " + base::Quote(job.name_space)));
}

void Jobs::Drain() {
  context_.draining = true;
  for (const JobReport& job : Report()) {
    if (job.open_rounds.empty() || job.open_rounds[0].missing.empty()) continue;
    spdlog::info("waiting, up to --drain-timeout, for {} of job {}",
                 NameRanks(job.open_rounds[0].missing), base::Quote(job.job.name));
  }
  timer_->WakeBy(timer_->now());
}

bool Jobs::EndDrain() {
  bool any = false;
  for (const std::shared_ptr<Job>& job : All())
    any |= job->Abort(absl::StatusCode::kUnavailable,
                      "the server is stopping, and --drain-timeout has passed");
  return any;
}

void Jobs::Tick() {
  for (const std::shared_ptr<Job>& job : All()) job->Tick();
  absl::MutexLock lock(&mutex_);
  std::erase_if(jobs_, [](const auto& entry) { return entry.second->over(); });
}

}  // namespace fanfold::server
