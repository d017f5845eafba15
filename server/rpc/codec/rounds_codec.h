// The messages of the Rounds service other than Contribution, to and from plain structs.

#ifndef FANFOLD_SERVER_RPC_CODEC_ROUNDS_CODEC_H_
#define FANFOLD_SERVER_RPC_CODEC_ROUNDS_CODEC_H_

#include <array>
#include <span>

#include "fanfold/v1/rounds.pb.h"
#include "server/rounds/core/job.h"
#include "server/transport/send_policy.h"
#include "server/transport/send_queue.h"

namespace fanfold::server {

// JoinResponse.features.
inline constexpr std::array kRoundsFeatures = {"exactly_once",
                                               "finite_steps",
                                               "average",
                                               "master_weights",
                                               "narrow_deltas",
                                               "job_warnings",
                                               "any_rank",
                                               "weights_epoch",
                                               "compression",
                                               "reduce",
                                               "gather",
                                               "scatter",
                                               "reduce_scatter",
                                               "all_to_all",
                                               "uneven_all_gather",
                                               "send",
                                               "recv",
                                               "product",
                                               "and",
                                               "or",
                                               "xor",
                                               "ties",
                                               "result_ring",
                                               "fragments",
                                               "durable",
                                               "clip_norm",
                                               "median",
                                               "job_history"};

JoinParams DecodeJoinParams(const v1::JoinRequest& request);

void WriteJoined(const SendQueue::Notices::Joined& joined, const SendPolicy& policy,
                 v1::JoinResponse& out);

// `destinations` are the ranges that the contribution named for its results, if it named any.
void WriteResult(SendQueue::Result result, std::span<const v1::SharedRange> destinations,
                 v1::RoundResult& out);

void WriteJobReport(const JobReport& report, v1::ListJobsResponse::Job& out);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_ROUNDS_CODEC_H_
