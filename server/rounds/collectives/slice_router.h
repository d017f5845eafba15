// One slice of a round as a collective sees it: each rank's input, and two ways to make results.

#ifndef FANFOLD_SERVER_ROUNDS_COLLECTIVES_SLICE_ROUTER_H_
#define FANFOLD_SERVER_ROUNDS_COLLECTIVES_SLICE_ROUTER_H_

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/rounds/core/job_context.h"

namespace fanfold::server {

// Writes results at once to the sinks that are in place, and keeps them as pieces for the others.
// One thread at a time uses a router. Routers of one round may work at once, without the job's
// lock.
class SliceRouter {
 public:
  static constexpr int kEveryRank = -1;

  // Part of a result, for SliceSink::Commit. It has only a size if no sink needs its bytes.
  struct Piece {
    bool IsFor(int rank) const { return to == kEveryRank || to == rank; }

    int to;
    Bytes bytes;
  };

  // Fills `out` with the result for the inputs' bytes from `start` on.
  using BlockFunction = absl::FunctionRef<absl::Status(int64_t start, const Bytes& out)>;

  // Takes the slice from every rank's source, so it needs the job's lock. `contributions` is in
  // rank order, and must outlive the router.
  SliceRouter(const Slice& slice, std::span<const Contribution> contributions, JobContext& context);

  const Slice& slice() const { return slice_; }
  int world_size() const { return static_cast<int>(contributions_.size()); }
  const Contribution& contribution(int rank) const { return contributions_[rank]; }
  Arithmetic& arithmetic() const { return context_->arithmetic; }

  // The dtype and shape of the rank's tensor that the slice belongs to, and its bytes of the slice.
  const kernels::Tensor& tensor(int rank) const {
    return contributions_[rank].items[slice_.item].tensor;
  }
  const Bytes& input(int rank) const { return inputs_[rank]; }

  // Each of these gives as many bytes as the slice has to the rank `to`, or to kEveryRank, at
  // `offset` in its result tensor. Forward gives the input of the rank `from`.
  absl::Status Forward(int from, int to, int64_t offset);
  absl::Status Compute(int to, int64_t offset, BlockFunction function);

  // Frees the inputs' memory, once the collective has routed the slice.
  void DropInputs() { inputs_.clear(); }

  // In the order that they were made.
  std::span<const Piece> pieces() const { return pieces_; }

 private:
  std::span<const Contribution> Receivers(int to) const;
  bool AnySink(int to, bool in_place) const;
  void WriteInPlace(int to, int64_t offset, const Bytes& bytes) const;

  Slice slice_;
  std::span<const Contribution> contributions_;
  JobContext* context_;
  std::vector<Bytes> inputs_;  // By rank.
  std::vector<Piece> pieces_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_COLLECTIVES_SLICE_ROUTER_H_
