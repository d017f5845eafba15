// Programs from their wire form, and explanations to it.

#ifndef FANFOLD_SERVER_RPC_PROGRAM_CODEC_H_
#define FANFOLD_SERVER_RPC_PROGRAM_CODEC_H_

#include <memory>

#include "fanfold/v1/runtime.pb.h"
#include "kernels/compiler/explain.h"

namespace fanfold::server {

kernels::Node DecodeNode(const v1::Node& given);
kernels::Program DecodeProgram(const v1::Program& given);

std::unique_ptr<v1::ExplainResponse> EncodeExplanation(const kernels::Explanation& explanation);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_PROGRAM_CODEC_H_
