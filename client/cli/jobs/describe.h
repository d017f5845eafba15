// Jobs as text and as JSON.

#ifndef FANFOLD_CLIENT_CLI_JOBS_DESCRIBE_H_
#define FANFOLD_CLIENT_CLI_JOBS_DESCRIBE_H_

#include <string>
#include <vector>

#include "client/cli/report.h"

namespace fanfold::cli {

std::string DescribeJobs(const std::vector<JobInfo>& jobs);

// A job has the key "history" only if it has one.
Json JobsToJson(const std::vector<JobInfo>& jobs);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_JOBS_DESCRIBE_H_
