// The messages of the Rounds service, to and from the types of server/rounds.

#ifndef FANFOLD_SERVER_RPC_ROUNDS_CODEC_H_
#define FANFOLD_SERVER_RPC_ROUNDS_CODEC_H_

#include "fanfold/v1/rounds.pb.h"
#include "server/rpc/services.h"

namespace fanfold::server {

// JoinResponse.features.
inline constexpr std::array kRoundsFeatures = {"exactly_once",   "finite_steps",  "average",
                                               "master_weights", "narrow_deltas", "job_warnings",
                                               "any_rank",       "weights_epoch"};

JoinParams DecodeJoinParams(const v1::JoinRequest& request);

// Takes memory for the tensors that lie in the message.
absl::StatusOr<Contribution> DecodeContribution(const v1::Contribution& given,
                                                const Jobs::Membership& member,
                                                Clock::time_point now, Services& services);

void WriteJobReport(const JobReport& report, v1::ListJobsResponse::Job& out);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_ROUNDS_CODEC_H_
