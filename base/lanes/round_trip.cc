// This is a file of its own because <linux/tcp.h> cannot be included beside Asio's <netinet/tcp.h>,
// whose tcp_info lacks the field.

#include "base/lanes/round_trip.h"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <algorithm>

namespace fanfold::lanes {

std::chrono::microseconds ShortestRoundTrip(int socket) {
  tcp_info info{};
  socklen_t size = sizeof(info);
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  // Before its first sample, tcpi_min_rtt is the largest number and tcpi_rtt is 0.
  return std::chrono::microseconds(std::min(info.tcpi_min_rtt, info.tcpi_rtt));
}

}  // namespace fanfold::lanes
