// The memory that an elastic job needs on this server. docs/elastic.md has the formula.

#ifndef FANFOLD_SERVER_ROUNDS_WEIGHTS_FOOTPRINT_H_
#define FANFOLD_SERVER_ROUNDS_WEIGHTS_FOOTPRINT_H_

#include "server/rounds/core/contribution.h"
#include "server/rounds/core/job_context.h"

namespace fanfold::server {

struct Footprint {
  // The room that must be free for any step to come.
  int64_t headroom() const { return needed - held; }

  // RESOURCE_EXHAUSTED, with the size that the job needs, unless the headroom is free.
  absl::Status CheckRoom(const kernels::BufferPool& pool) const;

  int64_t weights = 0;  // Of all the fragments.
  int64_t held = 0;     // The weights and state that the job has now.
  int64_t settled = 0;  // The same, once every fragment has taken a step.
  int64_t needed = 0;   // At the peak of the largest step.

  // The new weights and state of the step that was asked about, and whether they differ in size
  // from the old.
  int64_t renewed = 0;
  bool grows = false;
};

// Fragments that have yet to take a step are taken to get this one's optimizer and compression.
Footprint MeasureFootprint(JobContext& context, const Key& job, const Contribution& step);

// RESOURCE_EXHAUSTED, with the size that the job needs, unless the weights themselves have room.
absl::Status CheckRoomForWeights(JobContext& context, const Key& job, const Contribution& initial);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_WEIGHTS_FOOTPRINT_H_
