// One slice of a part as a collective sees it: each giver's input, and two ways to make results.

#ifndef FANFOLD_SERVER_ROUNDS_COLLECTIVES_SLICE_ROUTER_H_
#define FANFOLD_SERVER_ROUNDS_COLLECTIVES_SLICE_ROUTER_H_

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/rounds/core/job_context.h"

namespace fanfold::server {

// The ranks that give one part of a round, and those that receive it, each in rank order.
struct PartEnds {
  struct End {
    // A slice of the part, with its `item` as this end counts.
    Slice Own(Slice slice) const {
      slice.item += first_item;
      return slice;
    }

    const Contribution* contribution;
    size_t first_item;  // The index of the part's first tensor, among its tensors or its results.
  };

  std::vector<End> givers, receivers;
};

// Writes results at once to the sinks that are in place, and keeps them as pieces for the others.
// One thread at a time uses a router. Routers of one round may work at once, without the job's
// lock.
class SliceRouter {
 public:
  // Fills `out` with the result for the inputs' bytes from `start` on.
  using BlockFunction = absl::FunctionRef<absl::Status(int64_t start, const Bytes& out)>;

  // Takes the slice from every giver's source, so it needs the job's lock. The slice's `item`
  // counts within the part. `ends` must outlive the router.
  SliceRouter(const Slice& slice, const PartEnds& ends, JobContext& context);

  const Slice& slice() const { return slice_; }
  const PartEnds& ends() const { return *ends_; }
  Slice SliceOf(const PartEnds::End& end) const { return end.Own(slice_); }

  int giver_count() const { return static_cast<int>(ends_->givers.size()); }
  const Contribution& giver(int i) const { return *ends_->givers[i].contribution; }
  const Bytes& input(int i) const { return inputs_[i]; }
  Arithmetic& arithmetic() const { return context_->arithmetic; }

  // The tensor that the slice belongs to.
  const NamedTensor& item() const { return giver(0).items[SliceOf(ends_->givers[0]).item]; }

  // Each of these gives every receiver as many bytes as the slice has. Forward puts the input of
  // one giver at `offset` in the result tensor, and Compute puts its bytes at the slice's own
  // offset.
  absl::Status Forward(int from, int64_t offset);
  absl::Status Compute(BlockFunction function);

  // Frees the inputs' memory, once the collective has routed the slice.
  void DropInputs() { inputs_.clear(); }

  // For SliceSink::Commit, in the order that they were made. A piece has only a size if no sink
  // needs its bytes.
  std::span<const Bytes> pieces() const { return pieces_; }

 private:
  bool AnySink(bool in_place) const;
  void WriteInPlace(int64_t offset, const Bytes& bytes) const;

  Slice slice_;
  const PartEnds* ends_;
  JobContext* context_;
  std::vector<Bytes> inputs_;  // By giver.
  std::vector<Bytes> pieces_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_COLLECTIVES_SLICE_ROUTER_H_
