// Asking each of the tool's servers for its jobs.

#ifndef FANFOLD_CLIENT_CLI_JOBS_SURVEY_H_
#define FANFOLD_CLIENT_CLI_JOBS_SURVEY_H_

#include <chrono>
#include <vector>

#include "client/cli/connection.h"

namespace fanfold::cli {

struct Survey {
  std::vector<JobInfo> jobs;
  // One for each server that did not answer.
  std::vector<Error> errors;
  bool any_answered = false;
};

// A server that is down may be why a job hangs, so it must not hide what the others know.
// Thread-safe.
class Surveyor {
 public:
  // Throws Error for a target or credentials that could never work.
  Surveyor(const Connection& connection, const ListJobsOptions& options);

  Survey Ask();

 private:
  const ListJobsOptions options_;
  std::vector<Client> clients_;
};

// A view that refreshes must not hang with a server.
inline constexpr auto kRefreshTimeout = std::chrono::seconds(5);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_JOBS_SURVEY_H_
