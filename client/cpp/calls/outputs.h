// Checks of the tensors that a caller gives as `out`.

#ifndef FANFOLD_CLIENT_CPP_CALLS_OUTPUTS_H_
#define FANFOLD_CLIENT_CPP_CALLS_OUTPUTS_H_

#include <cstddef>
#include <vector>

#include "fanfold/tensor.h"

namespace fanfold::internal {

// The address ranges of the `out` tensors. A model has thousands, so the ranges are kept sorted.
class Outputs {
 public:
  // Throws Error unless `out` is empty, or has one entry for each result and no two overlap.
  static void Validate(const std::vector<Tensor>& out, size_t results);

  explicit Outputs(const std::vector<Tensor>& out);

  // Whether the tensor overlaps any of them. They must have passed Validate.
  bool Overlap(const Tensor& tensor) const;

 private:
  struct Extent {
    const std::byte* begin;
    const std::byte* end;
    size_t position;
  };
  std::vector<Extent> extents_;
};

// Throws Error unless `out` can hold a result of this dtype and shape.
void RequireFit(const Tensor& out, DType dtype, const Shape& shape);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_OUTPUTS_H_
