// The subcommands that show and end jobs.

#include <unistd.h>

#include <thread>

#include "client/cli/jobs/describe.h"
#include "client/cli/jobs/survey.h"
#include "client/cpp/api/targets.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

int ReportSurvey(const Command& command, const Survey& survey) {
  if (survey.any_answered) Report(command, JobsToJson(survey.jobs), DescribeJobs(survey.jobs));
  std::cout.flush();
  int status = 0;
  for (const Error& error : survey.errors) status = ReportError(error);
  return status;
}

// A terminal is redrawn. Anything else gets one report after another, until it stops reading.
int Watch(const Command& command) {
  Surveyor surveyor(command.connection,
                    {.idle = true, .timeout = command.call.timeout.value_or(kRefreshTimeout)});
  const bool redraws = !command.json && isatty(STDOUT_FILENO) == 1;
  while (std::cout) {
    const Survey survey = surveyor.Ask();
    if (redraws) std::cout << "\x1b[H\x1b[J";
    ReportSurvey(command, survey);
    if (!redraws && !command.json) std::cout << std::endl;
    std::this_thread::sleep_for(std::chrono::seconds(1));
  }
  return 1;
}

}  // namespace

int Jobs(const Command& command) {
  if (command.watch) return Watch(command);
  return ReportSurvey(
      command, Surveyor(command.connection, {.idle = true, .timeout = command.call.timeout}).Ask());
}

int Abort(const Command& command) {
  if (command.arguments.size() != 1) internal::FailInvalid("abort takes the name of one job");
  const std::string& job = command.arguments[0];
  internal::ClientWithoutInfo::Connect(command.connection.target, command.connection.Options())
      .Abort(job, {.remove_weights = command.remove_weights, .timeout = command.call.timeout});
  return Report(command, {{"aborted", job}}, "");
}

}  // namespace fanfold::cli
