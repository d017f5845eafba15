// The subcommands that show and end jobs.

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "client/cli/report.h"
#include "client/cpp/api/targets.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

// The epoch is given as text, since JSON readers round numbers past 2^53.
std::string EpochOf(const JobInfo& job) { return absl::StrFormat("%016x", job.epoch); }

double AgeOf(const JobInfo::OpenRound& round) {
  return std::chrono::duration<double>(round.age).count();
}

Json ToJson(const JobInfo& job) {
  Json workers = Json::array();
  for (const auto& [rank, host, pid, connected] : job.workers) {
    workers.push_back({{"rank", rank}, {"host", host}, {"pid", pid}, {"connected", connected}});
  }
  Json rounds = Json::array();
  for (const JobInfo::OpenRound& round : job.open_rounds) {
    rounds.push_back({{"key", round.key},
                      {"kind", round.kind},
                      {"age_seconds", AgeOf(round)},
                      {"arrived", round.arrived},
                      {"missing", round.missing}});
  }
  return {{"name", job.name},
          {"target", job.target},
          {"epoch", EpochOf(job)},
          {"world_size", job.world_size},
          {"min_workers", job.min_workers},
          {"completed_rounds", job.completed_rounds},
          {"workers", workers},
          {"open_rounds", rounds}};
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
  return base::Cat("round ", round.key, " (", round.kind, ")");
}

// Names and hosts can be any text, so they are escaped.
std::string Describe(const JobInfo& job) {
  std::string text = absl::StrFormat(
      "job \"%s\" on %s\n  %s, world size %d, epoch %s, %d rounds completed\n",
      absl::Utf8SafeCEscape(job.name), job.target,
      job.min_workers == 0 ? "strict" : base::Cat("elastic, min workers ", job.min_workers),
      job.world_size, EpochOf(job), job.completed_rounds);
  for (const JobInfo::OpenRound& round : job.open_rounds) {
    absl::StrAppendFormat(&text, "  %s open for %.1f s; %s\n", NameOf(round), AgeOf(round),
                          RanksOf(round));
  }
  constexpr auto kRow = "  %4s  %-9s  %8s  %s\n";
  absl::StrAppendFormat(&text, kRow, "RANK", "STATE", "PID", "HOST");
  for (const JobInfo::Worker& worker : job.workers) {
    absl::StrAppendFormat(&text, kRow, base::Cat(worker.rank), StateOf(job, worker),
                          base::Cat(worker.pid), absl::Utf8SafeCEscape(worker.host));
  }
  std::vector<int> absent;
  for (int rank = 0; rank < job.world_size; ++rank) {
    if (std::ranges::count(job.workers, rank, &JobInfo::Worker::rank) == 0) absent.push_back(rank);
  }
  if (!absent.empty()) absl::StrAppend(&text, "  not joined: ", FormatRanks(absent), "\n");
  return text;
}

}  // namespace

// A server that is down may be why a job hangs, so it must not hide what the others know.
int Jobs(const Command& command) {
  const ClientOptions options = command.connection.Options();
  Json json = Json::array();
  std::string text;
  int status = 0;
  bool answered = false;
  for (const std::string& target : internal::SplitTargets(command.connection.target)) {
    try {
      for (const JobInfo& job :
           internal::ClientWithoutInfo::Connect(target, options).Jobs(command.call)) {
        json.push_back(ToJson(job));
        absl::StrAppend(&text, text.empty() ? "" : "\n", Describe(job));
      }
      answered = true;
    } catch (const Error& error) {
      status = ReportError(error);
    }
  }
  if (answered) Report(command, json, text.empty() ? "no jobs\n" : text);
  return status;
}

int Abort(const Command& command) {
  if (command.arguments.size() != 1) internal::FailInvalid("abort takes the name of one job");
  const std::string& job = command.arguments[0];
  internal::ClientWithoutInfo::Connect(command.connection.target, command.connection.Options())
      .Abort(job, {.remove_weights = command.remove_weights, .timeout = command.call.timeout});
  return Report(command, {{"aborted", job}}, "");
}

}  // namespace fanfold::cli
