// What the ranks of the all-reduce workload give, and what they must get back.

#ifndef FANFOLD_CLIENT_LOAD_SUMS_H_
#define FANFOLD_CLIENT_LOAD_SUMS_H_

#include <cstdint>
#include <span>

#include "base/compression/format.h"

namespace fanfold::load {

// The values change with the element and the round, so a misplaced or stale result shows. None is
// negative, and every sum of them over the ranks is exact in float32.
void FillContribution(std::span<float> values, uint32_t round, int rank);

// Whether `values` is the sum of the ranks' contributions. Without compression it must be exact.
// With it, an element may be off by what compression.proto allows: 1.5 quanta of each contribution,
// and half a quantum of the result.
bool IsRightSum(std::span<const float> values, uint32_t round, int ranks,
                base::Compression compression);

}  // namespace fanfold::load

#endif  // FANFOLD_CLIENT_LOAD_SUMS_H_
