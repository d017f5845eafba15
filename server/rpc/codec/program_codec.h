// Converts programs from their messages.

#ifndef FANFOLD_SERVER_RPC_CODEC_PROGRAM_CODEC_H_
#define FANFOLD_SERVER_RPC_CODEC_PROGRAM_CODEC_H_

#include "fanfold/v1/program.pb.h"
#include "kernels/core/program.h"

namespace fanfold::server {

// These copy what they are given, and check nothing: the compiler does.
kernels::Attribute DecodeAttribute(const v1::Attribute& given);

// These fill an empty struct in place, since moving its inlined strings shows in small requests.
void DecodeNode(const v1::Node& given, kernels::Node& node);
void DecodeProgram(const v1::Program& given, kernels::Program& program);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_PROGRAM_CODEC_H_
