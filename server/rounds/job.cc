#include "server/rounds/job.h"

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

std::string DescribeServers(const Application::Terms& terms) {
  if (terms.servers.empty()) return "one server";
  return base::Cat("the servers ",
                   absl::StrJoin(terms.servers, ", ",
                                 [](std::string* out, const std::string& server) {
                                   out->append(base::Quote(server));
                                 }),
                   " (this is number ", terms.server_index, ")");
}

}  // namespace

Job::Job(Workshop& workshop, const Application& founder)
    : workshop_(workshop),
      key_(founder.job),
      terms_(founder.terms),
      epoch_(NewEpoch()),
      members_(terms_.world_size) {}

Job::Turn::~Turn() {
  job_.Advance();
  std::vector<std::shared_ptr<Link>> links = std::exchange(job_.unflushed_, {});
  job_.mutex_.Unlock();
  for (const std::shared_ptr<Link>& link : links) link->Flush();
}

absl::Status Job::CheckTerms(const Application& application) const {
  using T = const Application::Terms&;
  const auto differ = [&](const auto& describe) {
    const auto other =
        std::ranges::find_if(members_, [](const Member& m) { return m.link != nullptr; });
    return Failure(
        absl::StatusCode::kInvalidArgument,
        base::Cat(application.rank ? base::Cat("rank ", *application.rank) : "this worker",
                  " joins with ", describe(application.terms), ", but rank ",
                  other - members_.begin(), " joined with ", describe(terms_)));
  };
  T terms = application.terms;
  if (terms.world_size != terms_.world_size)
    return differ([](T t) { return base::Cat("world_size ", t.world_size); });
  if (terms.min_workers != terms_.min_workers) {
    return differ([](T t) {
      return t.min_workers == 0 ? "no min_workers" : base::Cat("min_workers ", t.min_workers);
    });
  }
  if (terms.straggler_wait != terms_.straggler_wait) {
    return differ([](T t) {
      return "straggler_wait " + absl::FormatDuration(absl::FromChrono(t.straggler_wait));
    });
  }
  if (terms.servers != terms_.servers || terms.server_index != terms_.server_index)
    return differ(DescribeServers);
  if (application.epoch != 0 && application.epoch != epoch_)
    return Failure(absl::StatusCode::kFailedPrecondition,
                   "it has started afresh, with a new epoch");
  return absl::OkStatus();
}

std::optional<absl::StatusOr<Job::Seat>> Job::Admit(const Application& application,
                                                    std::shared_ptr<Link> link) {
  const Turn turn(*this);
  if (over_) return std::nullopt;
  const absl::Status terms = CheckTerms(application);
  const absl::StatusOr<int> rank = terms.ok() ? ChooseRank(application) : terms;
  if (!rank.ok()) {
    // A refused founder leaves no job behind.
    over_ = std::ranges::none_of(members_, &Member::seen);
    return rank.status();
  }
  const Seat seat{*rank, link.get()};
  members_[*rank] = {std::move(link),      true, false, application.host, application.pid,
                     application.worker_id};
  To(*rank).Welcome(*rank, epoch_);
  OnAdmitted(*rank);
  return seat;
}

void Job::Contribute(Seat seat, uint64_t tag, absl::StatusOr<Contribution> contribution) {
  if (contribution.ok()) {
    const absl::Status status =
        CheckContribution(*contribution, terms_.world_size, terms_.min_workers > 0);
    if (!status.ok()) contribution = status;
  }
  const Turn turn(*this);
  if (over_ || !Seated(seat)) return;
  if (contribution.ok()) workshop_.alarm.Set(contribution->deadline);
  OnContribution(seat.rank, tag, std::move(contribution));
}

void Job::Receive(Seat seat, uint64_t tag, base::ChunkSource& chunk) {
  const Turn turn(*this);
  if (!over_ && Seated(seat)) OnChunk(seat.rank, tag, chunk);
}

void Job::Resume() { const Turn turn(*this); }

void Job::Leave(Seat seat) {
  const Turn turn(*this);
  if (Seated(seat)) members_[seat.rank].leaving = true;
}

void Job::Lose(Seat seat, const std::string& how) {
  const Turn turn(*this);
  if (!over_ && Seated(seat)) OnLost(seat.rank, how);
}

bool Job::Abort(absl::StatusCode code, std::string_view why) {
  const Turn turn(*this);
  if (over_) return false;
  Stop(Failure(code, why));
  return true;
}

void Job::Tick(Clock::time_point now) {
  const Turn turn(*this);
  if (!over_) OnTick(now);
}

std::optional<JobReport> Job::Report() const {
  absl::MutexLock lock(&mutex_);
  if (over_) return std::nullopt;
  JobReport report{key_,
                   epoch_,
                   terms_.world_size,
                   terms_.min_workers,
                   {},
                   OpenRounds(Clock::now()),
                   completed_rounds_};
  for (int rank = 0; rank < terms_.world_size; ++rank) {
    const Member& member = members_[rank];
    if (member.seen)
      report.workers.push_back({rank, member.host, member.pid, member.link != nullptr});
  }
  return report;
}

Link& Job::To(int rank) {
  const std::shared_ptr<Link>& link = members_[rank].link;
  if (unflushed_.empty() || unflushed_.back() != link) unflushed_.push_back(link);
  return *link;
}

void Job::Dismiss(int rank, absl::Status status) {
  if (members_[rank].link == nullptr) return;
  To(rank).End(std::move(status));
  members_[rank].link = nullptr;
  members_[rank].leaving = false;
}

void Job::DismissAll(const absl::Status& status) {
  for (int rank = 0; rank < terms_.world_size; ++rank) Dismiss(rank, status);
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
