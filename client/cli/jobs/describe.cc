#include "client/cli/jobs/describe.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/units.h"

namespace fanfold::cli {
namespace {

// A worker is pointed out if its last norm was more than this many times its round's median.
constexpr double kOutlierRatio = 10;

// The epoch is given as text, since JSON readers round numbers past 2^53.
std::string EpochOf(const JobInfo& job) { return absl::StrFormat("%016x", job.epoch); }

double Seconds(std::chrono::duration<double> duration) { return duration.count(); }

bool IsOutlier(const JobInfo::Worker& worker) {
  return worker.norm_ratio.value_or(0) > kOutlierRatio;
}

// Names and hosts can be any text, so they are escaped.
std::string Quoted(const std::string& name) {
  return base::Cat("\"", absl::Utf8SafeCEscape(name), "\"");
}

// Formats sorted ranks as ranges, such as "0-2, 5".
std::string FormatRanks(const std::vector<int>& ranks) {
  std::string text;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    absl::StrAppend(&text, first == 0 ? "" : ", ", ranks[first],
                    last == first ? "" : base::Cat("-", ranks[last]));
  }
  return ranks.empty() ? "none" : text;
}

bool IsPointToPoint(const JobInfo::OpenRound& round) {
  return round.kind == "send" || round.kind == "recv";
}

const char* StateOf(const JobInfo& job, const JobInfo::Worker& worker) {
  if (!worker.connected) return "gone";
  bool awaited = false;
  for (const JobInfo::OpenRound& round : job.open_rounds) {
    if (std::ranges::count(round.arrived, worker.rank) > 0) return "arrived";
    if (!IsPointToPoint(round)) return "missing";
    awaited |= std::ranges::count(round.missing, worker.rank) > 0;
  }
  return awaited ? "missing" : "connected";
}

std::string RanksOf(const JobInfo::OpenRound& round) {
  if (!IsPointToPoint(round) || round.arrived.size() != 1)
    return base::Cat("arrived: ", FormatRanks(round.arrived),
                     "; missing: ", FormatRanks(round.missing));
  return base::Cat("rank ", round.arrived[0], " waits for ",
                   round.missing.empty() ? "any rank" : base::Cat("rank ", round.missing[0]));
}

std::string NameOf(const JobInfo::OpenRound& round) {
  if (IsPointToPoint(round)) return base::Cat(round.kind, " with tag ", round.key);
  return base::Cat("round ", round.key, " (", round.kind,
                   round.fragment.empty() ? "" : " of " + Quoted(round.fragment), ")");
}

std::string Summary(const JobInfo& job) {
  if (job.idle && job.world_size == 0) return "idle since before the server started";
  return absl::StrFormat(
      "%s%s, world size %d, %s, %d rounds completed",
      job.min_workers == 0 ? "strict" : base::Cat("elastic, min workers ", job.min_workers),
      job.durable ? ", durable" : "", job.world_size, job.idle ? "idle" : "epoch " + EpochOf(job),
      job.completed_rounds);
}

std::string Steps(const JobInfo& job) {
  std::map<uint64_t, std::vector<std::string>> fragments;
  std::string text;
  for (const auto& [name, step] : job.steps) {
    if (name.empty()) {
      text = base::Cat("  step ", step, "\n");
    } else {
      fragments[step].push_back(Quoted(name));
    }
  }
  for (const auto& [step, names] : fragments) {
    absl::StrAppend(&text, "  step ", step, " in fragment", names.size() > 1 ? "s " : " ",
                    absl::StrJoin(names, ", "), "\n");
  }
  return text;
}

constexpr auto kCountColumns = "%7s  %6s  %7s  %7s  %8s  %10s  %9s  ";

std::string CountsOf(const JobInfo::Worker& worker) {
  return absl::StrFormat(kCountColumns, base::Cat(worker.counted), base::Cat(worker.missed),
                         base::Cat(worker.refused), base::Cat(worker.clipped),
                         absl::StrFormat("%.2f s", Seconds(worker.lateness)),
                         base::FormatBytes(static_cast<int64_t>(worker.bytes)),
                         worker.norm ? absl::StrFormat("%.3g", *worker.norm) : "-");
}

// A strict job keeps no counts, and nor does an older server.
std::string WorkerTable(const JobInfo& job) {
  if (job.workers.empty()) return "";
  const bool counts = std::ranges::any_of(job.workers, [](const JobInfo::Worker& worker) {
    return worker.counted + worker.missed + worker.refused > 0;
  });
  constexpr auto kRow = "  %4s  %-9s  %8s  %s%s\n";
  const std::string heads = absl::StrFormat(kCountColumns, "COUNTED", "MISSED", "REFUSED",
                                            "CLIPPED", "LATE", "SENT", "NORM");
  std::string text = absl::StrFormat(kRow, "RANK", "STATE", "PID", counts ? heads : "", "HOST");
  for (const JobInfo::Worker& worker : job.workers) {
    absl::StrAppendFormat(&text, kRow, base::Cat(worker.rank), StateOf(job, worker),
                          base::Cat(worker.pid), counts ? CountsOf(worker) : "",
                          absl::Utf8SafeCEscape(worker.host));
  }
  for (const JobInfo::Worker& worker : job.workers) {
    if (!IsOutlier(worker)) continue;
    absl::StrAppendFormat(&text,
                          "  outlier: rank %d, whose last deltas had %.4g times the median norm\n",
                          worker.rank, *worker.norm_ratio);
  }
  return text;
}

std::string DescribeJob(const JobInfo& job) {
  std::string text = base::Cat("job ", Quoted(job.name), " on ", job.target, "\n  ", Summary(job),
                               "\n", Steps(job));
  for (const JobInfo::OpenRound& round : job.open_rounds) {
    absl::StrAppendFormat(&text, "  %s open for %.1f s; %s\n", NameOf(round), Seconds(round.age),
                          RanksOf(round));
  }
  text += WorkerTable(job);
  std::vector<int> absent;
  for (int rank = 0; rank < job.world_size; ++rank) {
    if (std::ranges::count(job.workers, rank, &JobInfo::Worker::rank) == 0) absent.push_back(rank);
  }
  if (!absent.empty()) absl::StrAppend(&text, "  not joined: ", FormatRanks(absent), "\n");
  return text;
}

Json OrNull(const std::optional<double>& value) { return value ? Json(*value) : Json(); }

Json WorkerToJson(const JobInfo& job, const JobInfo::Worker& worker) {
  Json json = {{"rank", worker.rank},
               {"host", worker.host},
               {"pid", worker.pid},
               {"connected", worker.connected}};
  if (job.min_workers == 0) return json;
  json.update({{"counted", worker.counted},
               {"missed", worker.missed},
               {"refused", worker.refused},
               {"clipped", worker.clipped},
               {"bytes", worker.bytes},
               {"lateness_seconds", Seconds(worker.lateness)},
               {"norm", OrNull(worker.norm)},
               {"norm_ratio", OrNull(worker.norm_ratio)},
               {"outlier", IsOutlier(worker)}});
  return json;
}

Json PastRoundToJson(const JobInfo::PastRound& round) {
  Json entries = Json::array();
  for (const auto& [rank, outcome, lateness, norm] : round.entries) {
    entries.push_back({{"rank", rank},
                       {"outcome", outcome},
                       {"lateness_seconds", Seconds(lateness)},
                       {"norm", OrNull(norm)}});
  }
  return {{"kind", round.kind},
          {"fragment", round.fragment},
          {"key", round.key},
          {"end_time", Seconds(round.end_time.time_since_epoch())},
          {"duration_seconds", Seconds(round.duration)},
          {"entries", entries}};
}

Json JobToJson(const JobInfo& job) {
  Json workers = Json::array();
  for (const JobInfo::Worker& worker : job.workers) workers.push_back(WorkerToJson(job, worker));
  Json rounds = Json::array();
  for (const JobInfo::OpenRound& round : job.open_rounds) {
    rounds.push_back({{"key", round.key},
                      {"kind", round.kind},
                      {"age_seconds", Seconds(round.age)},
                      {"arrived", round.arrived},
                      {"missing", round.missing}});
    if (!round.fragment.empty()) rounds.back()["fragment"] = round.fragment;
  }
  Json json = {{"name", job.name},
               {"target", job.target},
               {"epoch", EpochOf(job)},
               {"world_size", job.world_size},
               {"min_workers", job.min_workers},
               {"completed_rounds", job.completed_rounds},
               {"workers", workers},
               {"open_rounds", rounds},
               {"idle", job.idle},
               {"durable", job.durable},
               {"steps", job.steps}};
  for (const JobInfo::PastRound& round : job.history)
    json["history"].push_back(PastRoundToJson(round));
  return json;
}

}  // namespace

std::string DescribeJobs(const std::vector<JobInfo>& jobs) {
  std::string text;
  for (const JobInfo& job : jobs)
    absl::StrAppend(&text, text.empty() ? "" : "\n", DescribeJob(job));
  return jobs.empty() ? "no jobs\n" : text;
}

Json JobsToJson(const std::vector<JobInfo>& jobs) {
  Json json = Json::array();
  for (const JobInfo& job : jobs) json.push_back(JobToJson(job));
  return json;
}

}  // namespace fanfold::cli
