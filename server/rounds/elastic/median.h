// The median of each element over several tensors.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_MEDIAN_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_MEDIAN_H_

#include <span>
#include <utility>
#include <vector>

#include "kernels/core/tensor.h"

namespace fanfold::server {

// Thread-safe. It sorts with a network of comparisons, which treats many elements at once and takes
// the same path whatever their values.
class Median {
 public:
  struct Term {
    const std::byte* elements;
    double scale = 1;  // Multiplies floats.
  };

  // `count` is the number of terms, and at least 1.
  explicit Median(size_t count);

  // Fills `out` from terms of `dtype`, which hold no NaN. With an even number of terms the result
  // is the mean of the middle two, which for integers is rounded toward 0.
  void Compute(std::span<const Term> terms, DType dtype, const kernels::Tensor& out) const;

 private:
  template <typename Wide, typename In, typename Out>
  void ComputeAs(std::span<const Term> terms, std::span<Out> out) const;

  // Each puts the lesser of two rows' elements in its first row.
  std::vector<std::pair<size_t, size_t>> comparisons_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_MEDIAN_H_
