// The sums and optimizer steps of rounds, as programs for the CPU's kernels.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_ARITHMETIC_H_
#define FANFOLD_SERVER_ROUNDS_CORE_ARITHMETIC_H_

#include <memory>
#include <optional>
#include <span>

#include "kernels/compiler/plan_cache.h"
#include "server/rounds/core/contribution.h"

namespace fanfold::server {

// Thread-safe, and works on the calling thread. Everything is elementwise, so no result depends on
// how a tensor is cut into runs.
class Arithmetic {
 public:
  struct Term {
    kernels::Buffer elements;
    double weight = 1;
    double scale = 1;  // Multiplies the floats in a sum or a mean, and is no part of its divisor.
  };

  // One operand of an update. `after` is separate memory, or null to discard the result.
  struct Change {
    kernels::Buffer before, after;
  };

  explicit Arithmetic(kernels::BufferPool& pool);

  // Reduces `count` elements of each term, in order, into `out`, which overlaps none of them. A sum
  // or mean of floats rounds to `out_dtype`, if one is given.
  absl::Status Reduce(ReduceOp op, DType dtype, int64_t count, std::vector<Term> terms,
                      const kernels::Buffer& out, std::optional<DType> out_dtype = std::nullopt);

  // As Reduce, for terms that are whole pages in `format`. The result has the bits that Reduce
  // gives for their float32 values, and is encoded too, unless a sum or mean has an `out_dtype`.
  static absl::Status ReduceEncoded(ReduceOp op, base::Compression format, int64_t count,
                                    std::span<const Term> terms, const kernels::Buffer& out,
                                    std::optional<DType> out_dtype = std::nullopt);

  // Applies the update op to the weights and the gradient. `state` holds the weights, then the
  // op's other operands in order; apply_adam's step is one int64.
  absl::Status Update(kernels::Node update, DType dtype, int64_t count,
                      const kernels::Buffer& gradient, std::span<const Change> state);

  // `results` has the memory for the program's one output, or for the update of each input.
  absl::Status Run(const kernels::Program& program, std::span<const kernels::Input> inputs,
                   std::span<const kernels::Buffer> results);

 private:
  kernels::BufferPool& pool_;
  const std::unique_ptr<kernels::Device> device_;
  kernels::PlanCache plans_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_ARITHMETIC_H_
