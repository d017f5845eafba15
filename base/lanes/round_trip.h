// A connection's delay, as TCP has measured it.

#ifndef FANFOLD_BASE_LANES_ROUND_TRIP_H_
#define FANFOLD_BASE_LANES_ROUND_TRIP_H_

#include <chrono>

namespace fanfold::lanes {

// The shortest round trip that the socket has seen, which leaves out the time spent in queues. It
// is 0 if the kernel does not say.
std::chrono::microseconds ShortestRoundTrip(int socket);

}  // namespace fanfold::lanes

#endif  // FANFOLD_BASE_LANES_ROUND_TRIP_H_
