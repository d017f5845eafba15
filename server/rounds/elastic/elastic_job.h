// A job whose workers come and go. Its rounds are named by keys, and close on a quorum.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_JOB_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_JOB_H_

#include "server/rounds/core/job.h"
#include "server/rounds/elastic/job_history.h"

namespace fanfold::server {

std::shared_ptr<Job> MakeElasticJob(JobContext& context, const JoinParams& first,
                                    std::shared_ptr<JobHistory> history);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_JOB_H_
