// A job in which every rank takes part in every round, and any failure ends the job.

#ifndef FANFOLD_SERVER_ROUNDS_STRICT_STRICT_JOB_H_
#define FANFOLD_SERVER_ROUNDS_STRICT_STRICT_JOB_H_

#include "server/rounds/core/job.h"

namespace fanfold::server {

std::shared_ptr<Job> MakeStrictJob(JobContext& context, const JoinParams& first);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_STRICT_STRICT_JOB_H_
