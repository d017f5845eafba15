// Converts a Call message to a request's arguments.

#ifndef FANFOLD_SERVER_RPC_CODEC_CALL_CODEC_H_
#define FANFOLD_SERVER_RPC_CODEC_CALL_CODEC_H_

#include <memory>

#include "fanfold/v1/runtime.pb.h"
#include "server/runtime/inbox.h"
#include "server/security/tokens.h"

namespace fanfold::server {

// PERMISSION_DENIED unless a token of that scope may make the call.
absl::Status CheckAllowed(const v1::Call& call, const Scope& scope);

// Passes `call` to Inbox::Accept, or to Inbox::Reject if it has no method or a negative timeout or
// is not `allowed`, and returns that status.
absl::Status AcceptCall(const v1::Call& call, std::shared_ptr<Caller> caller, Clock::time_point now,
                        Clock::time_point deadline, Inbox& inbox, const absl::Status& allowed = {});

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_CALL_CODEC_H_
