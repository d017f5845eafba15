// Streams over a closed round's contributions, in memory or on disk, a run at a time in rank order.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_MERGER_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_MERGER_H_

#include <optional>
#include <vector>

#include "server/rounds/elastic/held_contribution.h"
#include "server/rounds/elastic/median.h"
#include "server/rounds/weights/update.h"

namespace fanfold::server {

// What clip_norm multiplies the contribution's floats by.
double ClipScale(const HeldContribution& held);

// No bit of a result depends on where the contributions lie, or on the length of the runs.
class Merger final : public MergedTensors {
 public:
  // `given` is in rank order, and its contributions agree with `outline`, which must outlive the
  // merger.
  Merger(const Contribution& outline, std::vector<HeldContribution> given, JobContext& context);

  std::vector<ItemRun> Runs() const override;
  absl::Status Merge(const ItemRun& run, DType dtype, const kernels::Buffer& out) const override;
  kernels::Buffer Recycle(size_t item, const kernels::Tensor& like) override;

  // Fills the tensors of an all-reduce's result, which are encoded if the contributions are.
  absl::Status ReduceInto(const Contribution& result) const;

 private:
  absl::StatusOr<std::vector<Arithmetic::Term>> Read(const ItemRun& run) const;

  // Without a `dtype`, the result of encoded tensors is encoded.
  absl::Status Reduce(const ItemRun& run, std::optional<DType> dtype,
                      const kernels::Buffer& out) const;
  absl::Status MergeByMedian(const ItemRun& run, const kernels::Tensor& out) const;

  const Contribution& outline_;
  std::vector<HeldContribution> given_;  // Without those of weight 0, which are not read.
  JobContext& context_;
  std::optional<Median> median_;
  std::vector<std::vector<kernels::Buffer>> recyclable_;  // By tensor.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_MERGER_H_
