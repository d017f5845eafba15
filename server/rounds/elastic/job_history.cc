#include "server/rounds/elastic/job_history.h"

#include <algorithm>

#include "absl/time/clock.h"

namespace fanfold::server {
namespace {

using PastEntry = JobReport::PastRound::Entry;
using Outcome = JobReport::PastRound::Outcome;

constexpr size_t kMostPastRounds = 256, kMostPastEntries = 4096;

// The lower median, so that of two workers the larger one stands out.
std::optional<double> MedianNorm(const std::vector<PastEntry>& entries) {
  std::vector<double> norms;
  for (const PastEntry& entry : entries) {
    if (entry.norm) norms.push_back(*entry.norm);
  }
  if (norms.empty()) return std::nullopt;
  const auto middle = norms.begin() + (std::ssize(norms) - 1) / 2;
  std::ranges::nth_element(norms, middle);
  return *middle;
}

}  // namespace

void JobHistory::RecordJoin(const JobConfig& config, int rank, const std::string& host,
                            int64_t pid) {
  const absl::MutexLock lock(&mutex_);
  config_ = config;
  last_join_ = absl::Now();
  workers_.erase(workers_.lower_bound(config.world_size), workers_.end());
  JobReport::Worker& worker = workers_[rank];
  std::tie(worker.rank, worker.host, worker.pid) = std::tie(rank, host, pid);
}

void JobHistory::RecordUpload(int rank, int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  if (const auto found = workers_.find(rank); found != workers_.end()) found->second.bytes += bytes;
}

void JobHistory::RecordRefusal(int rank) {
  const absl::MutexLock lock(&mutex_);
  if (const auto found = workers_.find(rank); found != workers_.end()) ++found->second.refused;
}

void JobHistory::RecordWeights() {
  const absl::MutexLock lock(&mutex_);
  has_weights_ = true;
}

void JobHistory::RecordRound(PastRound round) {
  const std::optional<double> median = MedianNorm(round.entries);
  std::map<int, PastEntry> given;
  for (const PastEntry& entry : std::exchange(round.entries, {})) given.emplace(entry.rank, entry);

  const absl::MutexLock lock(&mutex_);
  for (auto& [rank, worker] : workers_) {
    const PastEntry& entry =
        round.entries.emplace_back(given.try_emplace(rank, PastEntry{rank}).first->second);
    if (entry.outcome == Outcome::kLate || entry.outcome == Outcome::kAbsent) ++worker.missed;
    if (entry.outcome == Outcome::kClipped) ++worker.clipped;
    if (entry.outcome != Outcome::kCounted && entry.outcome != Outcome::kClipped) continue;
    ++worker.counted;
    worker.lateness = entry.lateness;
    if (!entry.norm) continue;
    worker.norm = entry.norm;
    worker.norm_ratio = *median > 0 ? std::optional(*entry.norm / *median) : std::nullopt;
  }
  ++completed_rounds_;
  entries_ += round.entries.size();
  rounds_.push_back(std::move(round));
  for (; rounds_.size() > kMostPastRounds || entries_ > kMostPastEntries; rounds_.pop_front())
    entries_ -= rounds_.front().entries.size();
}

void JobHistory::RecordLateCall(int rank, const RoundId& id, Clock::duration lateness) {
  const absl::MutexLock lock(&mutex_);
  const auto round = std::find_if(rounds_.rbegin(), rounds_.rend(), [&](const PastRound& past) {
    return past.key == id.key && past.kind == id.kind && past.fragment == id.fragment;
  });
  if (round != rounds_.rend()) {
    const auto entry = std::ranges::find(round->entries, rank, &PastEntry::rank);
    if (entry != round->entries.end()) {
      // Only its first call counts, and none after a refusal.
      if (entry->outcome < Outcome::kLate || entry->lateness != Clock::duration()) return;
      *entry = {rank, Outcome::kLate, lateness};
    }
  }
  if (const auto found = workers_.find(rank); found != workers_.end())
    found->second.lateness = lateness;
}

void JobHistory::AddTo(JobReport& report, bool with_rounds) const {
  const absl::MutexLock lock(&mutex_);
  if (report.idle) {
    report.world_size = config_.world_size;
    report.min_workers = config_.min_workers;
    report.durable = config_.durable;
    report.completed_rounds = completed_rounds_;
  }
  std::map<int, JobReport::Worker> workers = workers_;
  for (const JobReport::Worker& member : report.workers) {
    workers.try_emplace(member.rank, member).first->second.connected = member.connected;
  }
  report.workers.clear();
  for (auto& [rank, worker] : workers) report.workers.push_back(std::move(worker));
  if (with_rounds) report.history.assign(rounds_.begin(), rounds_.end());
}

bool JobHistory::has_weights() const {
  const absl::MutexLock lock(&mutex_);
  return has_weights_;
}

absl::Time JobHistory::last_join() const {
  const absl::MutexLock lock(&mutex_);
  return last_join_;
}

}  // namespace fanfold::server
