// From a Contribution message to a Contribution.

#ifndef FANFOLD_SERVER_RPC_CODEC_CONTRIBUTION_CODEC_H_
#define FANFOLD_SERVER_RPC_CODEC_CONTRIBUTION_CODEC_H_

#include "fanfold/v1/rounds.pb.h"
#include "server/rpc/codec/transport_codec.h"

namespace fanfold::server {

// Takes memory for the tensors that lie in the message. The timeout counts from `now`.
absl::StatusOr<Contribution> DecodeContribution(const v1::Contribution& given,
                                                const ContributionSender& sender,
                                                Clock::time_point now);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_CONTRIBUTION_CODEC_H_
