#include "proto/wire/transport.h"

#include <grpc/grpc.h>
#include <malloc.h>

namespace fanfold::wire {

std::span<const ChannelSetting> ChannelSettings() {
  static constexpr ChannelSetting kSettings[] = {
      {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, kMaxMessageBytes},
      // Without pings, a lost host is noticed after two hours.
      {GRPC_ARG_KEEPALIVE_TIME_MS, 10'000},
      {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000},
      {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
      {GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1'000},
      // With SO_REUSEPORT, a second server would silently share the port.
      {GRPC_ARG_ALLOW_REUSEPORT, 0},
      // Without the probe a connection's window stays at 64 KiB beyond the message being read, so
      // each chunk waits a round trip. With it the window can grow to 32 MiB, so clients pace their
      // uploads, and the server sets a quota.
      {GRPC_ARG_HTTP2_BDP_PROBE, 1},
      {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20},
      {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20},
      {GRPC_ARG_ENABLE_RETRIES, 0},
      {GRPC_ARG_ENABLE_CHANNELZ, 0},
  };
  return kSettings;
}

void KeepAllocatorWarm() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 32 << 20);
}

}  // namespace fanfold::wire
