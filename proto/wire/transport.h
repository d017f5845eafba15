// The gRPC and allocator settings that both ends of a connection use.

#ifndef FANFOLD_PROTO_WIRE_TRANSPORT_H_
#define FANFOLD_PROTO_WIRE_TRANSPORT_H_

#include <cstdint>
#include <span>

#include "base/message_sizes.h"

namespace fanfold::wire {

using base::kMaxMessageBytes;

struct ChannelSetting {
  const char* name;
  int value;
};

// For ChannelArguments::SetInt and ServerBuilder::AddChannelArgument.
std::span<const ChannelSetting> ChannelSettings();

// Stops malloc from handing gRPC's read buffers back to the kernel after each message, only to
// fault them in again for the next. It affects the whole process, so programs call it, not
// libraries.
void KeepAllocatorWarm();

}  // namespace fanfold::wire

#endif  // FANFOLD_PROTO_WIRE_TRANSPORT_H_
