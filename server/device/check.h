// Compares a GPU's results with the CPU's, so that a card that computes wrongly never serves.

#ifndef FANFOLD_SERVER_DEVICE_CHECK_H_
#define FANFOLD_SERVER_DEVICE_CHECK_H_

#include "kernels/core/device.h"
#include "server/device/samples.h"

namespace fanfold::server {

struct SampleFigures {
  double error = 0;    // The largest difference, relative to the largest element of its result.
  double seconds = 0;  // The time of the fastest run's kernels, by the card's clock.
  int64_t bytes = 0;   // Of the inputs and results.
};

// Runs the sample once on the CPU, and `runs` times on the card, which must have memory of its own
// and no other work. Fails if a result differs by more than rounding, or if two runs differ at all.
absl::StatusOr<SampleFigures> CheckSample(const Sample& sample, kernels::Device& card,
                                          kernels::Device& cpu, int runs);

// Checks every sample at its smallest size. An error names the first that failed.
absl::Status CheckCard(kernels::Device& card, kernels::Device& cpu);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_DEVICE_CHECK_H_
