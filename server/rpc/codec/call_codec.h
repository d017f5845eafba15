// Converts a Call message to a request's arguments.

#ifndef FANFOLD_SERVER_RPC_CODEC_CALL_CODEC_H_
#define FANFOLD_SERVER_RPC_CODEC_CALL_CODEC_H_

#include <memory>

#include "fanfold/v1/runtime.pb.h"
#include "server/runtime/inbox.h"

namespace fanfold::server {

// Passes `call` to Inbox::Accept, or to Inbox::Reject if it has no method or a negative timeout,
// and returns that status.
absl::Status AcceptCall(const v1::Call& call, std::shared_ptr<Caller> caller, Clock::time_point now,
                        Clock::time_point deadline, Inbox& inbox);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_CALL_CODEC_H_
