// Holding a server at one level of load, and counting what comes back.

#ifndef FANFOLD_CLIENT_LOAD_MEASURE_H_
#define FANFOLD_CLIENT_LOAD_MEASURE_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "client/load/histogram.h"
#include "client/load/workload.h"

namespace fanfold::load {

struct LoadLevel {
  // Exactly one is positive: requests kept in flight, or requests begun each second.
  int64_t concurrency = 0;
  double rate = 0;

  // With a rate: whether the gaps are random, and how many requests may be in flight. An arrival
  // past that waits in the client, and the wait counts in its latency.
  bool poisson = false;
  int64_t max_outstanding = 4096;

  std::chrono::nanoseconds warmup = std::chrono::seconds(1);
  std::chrono::nanoseconds duration = std::chrono::seconds(5);
  CallOptions call;
};

// Covers the requests that were due after the warm-up, except that wrong results and failures count
// in the warm-up too.
struct Measurement {
  int64_t errors() const { return wrong + refused + failed; }

  // The latencies of the requests that got the right result.
  Histogram latency;
  // The sum of 1 / batch size over those requests, which is the number of batches that they took.
  double batches = 0;

  int64_t wrong = 0;
  // The requests that failed with RESOURCE_EXHAUSTED, and those that failed with any other code.
  int64_t refused = 0;
  int64_t failed = 0;
  std::string first_refusal;
  std::string first_failure;

  // The server has gone, so the sweep should stop.
  bool server_lost = false;

  // Arrivals that were still waiting in the client at the end.
  int64_t unsent = 0;

  // From the end of the warm-up to the end of the run, or to the last reply if that came later.
  double seconds = 0;
};

// Spreads the requests over `connections`, and calls `progress` a few times a second. Ends early if
// the server goes away.
Measurement Measure(std::span<const Workload* const> connections, const LoadLevel& level,
                    const std::function<void(const Measurement&)>& progress);

}  // namespace fanfold::load

#endif  // FANFOLD_CLIENT_LOAD_MEASURE_H_
