// Converts a request's result to a Reply message.

#ifndef FANFOLD_SERVER_RPC_CODEC_REPLY_CODEC_H_
#define FANFOLD_SERVER_RPC_CODEC_REPLY_CODEC_H_

#include "fanfold/v1/runtime.pb.h"
#include "proto/wire/chunks.h"
#include "server/runtime/request.h"

namespace fanfold::server {

// Writes the result or the failure of a finished request. On a stream, large tensors are added to
// `chunks`, to be sent after the reply.
void WriteReply(Request& request, v1::Reply& reply, wire::ChunkSender& chunks);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_REPLY_CODEC_H_
