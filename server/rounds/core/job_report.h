// What a job says about itself. ListJobsResponse in rounds.proto gives the meanings.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_JOB_REPORT_H_
#define FANFOLD_SERVER_ROUNDS_CORE_JOB_REPORT_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/rounds/core/job_config.h"

namespace fanfold::server {

struct JobReport {
  struct Worker {
    int rank = 0;
    std::string host;
    int64_t pid = 0;
    bool connected = false;
    uint64_t counted = 0, missed = 0, refused = 0, clipped = 0, bytes = 0;
    Clock::duration lateness{};
    std::optional<double> norm, norm_ratio;
  };

  struct Round {
    uint64_t key;
    RoundKind kind;
    Clock::duration age;
    std::vector<int> arrived, missing;
    std::string fragment;
  };

  struct PastRound {
    enum class Outcome : uint8_t { kCounted, kClipped, kRefused, kLate, kAbsent };

    struct Entry {
      int rank = 0;
      Outcome outcome = Outcome::kAbsent;
      Clock::duration lateness{};
      std::optional<double> norm;
    };

    RoundKind kind;
    std::string fragment;
    uint64_t key = 0;
    absl::Time end;
    Clock::duration duration{};
    std::vector<Entry> entries;  // Sorted by rank.
  };

  Key job;
  uint64_t epoch = 0;
  int world_size = 0, min_workers = 0;
  std::vector<Worker> workers;
  std::vector<Round> open_rounds;
  uint64_t completed_rounds = 0;
  bool idle = false, durable = false;
  std::map<std::string, uint64_t> steps;  // By fragment.
  std::vector<PastRound> history;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_JOB_REPORT_H_
