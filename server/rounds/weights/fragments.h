// The fragments of one elastic job on this server, and the checks that span them.

#ifndef FANFOLD_SERVER_ROUNDS_WEIGHTS_FRAGMENTS_H_
#define FANFOLD_SERVER_ROUNDS_WEIGHTS_FRAGMENTS_H_

#include <map>
#include <optional>
#include <string>

#include "server/rounds/weights/footprint.h"
#include "server/rounds/weights/weights.h"

namespace fanfold::server {

// Every call waits for the store. It is not thread-safe, and so is for the job's blocking work.
// The methods with the names of those of Weights act on the contribution's fragment.
class Fragments {
 public:
  Fragments(JobContext& context, Key job, const Weights::Run& run)
      : context_(context), job_(std::move(job)), run_(run) {}

  absl::StatusOr<RoundOutput> Latest(const Contribution& call);
  absl::StatusOr<RoundOutput> LatestAfterRestart(const Contribution& step, uint64_t worker_id);

  // The answer to an init, with a warning if the fragment has other weights than these. Returns
  // nothing if the fragment has none.
  absl::StatusOr<std::optional<RoundOutput>> Compare(const Contribution& initial);
  absl::StatusOr<bool> Init(const Contribution& initial);

  absl::StatusOr<Footprint> CheckStep(const Contribution& step);
  absl::StatusOr<RoundOutput> Step(const Contribution& step, MergedTensors& deltas,
                                   std::span<const Counted> counted);

 private:
  Weights WeightsOf(const Contribution& call) const {
    return {context_, job_, call.fragment, run_};
  }

  // With another list of servers, a worker would look for some fragments on another server, and
  // train them there alone.
  absl::Status CheckPosition(const Contribution& call);

  // A model that is whole for one worker and in fragments for another would be trained twice.
  absl::Status CheckNotMixed(const Contribution& initial) const;

  // Adds to an error about a fragment which rank has set it, or has set another.
  absl::Status NameOtherRank(const absl::Status& status, const Contribution& call) const;

  // Measures only if the fragment has not been measured with these arguments.
  Footprint FootprintOf(const Contribution& step);

  // A checkpoint holds on to the tensors that steps have since replaced.
  void AwaitCheckpointUnlessFree(int64_t bytes) const;

  JobContext& context_;
  const Key job_;
  const Weights::Run run_;

  std::optional<ServerPosition> position_;  // That of the named fragments, once it is known.
  std::map<std::string, int> setters_;      // By fragment, the first rank whose init it suited.

  // By fragment. Measuring reads every fragment, so these are kept until the job's size changes.
  struct Measured {
    Contribution step;
    Footprint footprint;
  };
  std::map<std::string, Measured> measured_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_WEIGHTS_FRAGMENTS_H_
