// Converts programs from their messages.

#ifndef FANFOLD_SERVER_RPC_CODEC_PROGRAM_CODEC_H_
#define FANFOLD_SERVER_RPC_CODEC_PROGRAM_CODEC_H_

#include "fanfold/v1/program.pb.h"
#include "kernels/core/program.h"

namespace fanfold::server {

// These copy what they are given, and check nothing: the compiler does.
kernels::Attribute DecodeAttribute(const v1::Attribute& given);
kernels::Node DecodeNode(const v1::Node& given);
kernels::Program DecodeProgram(const v1::Program& given);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_PROGRAM_CODEC_H_
