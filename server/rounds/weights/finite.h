// Reading the elements of host tensors, above all to find NaNs and infinities.

#ifndef FANFOLD_SERVER_ROUNDS_WEIGHTS_FINITE_H_
#define FANFOLD_SERVER_ROUNDS_WEIGHTS_FINITE_H_

#include "kernels/core/tensor.h"

namespace fanfold::server {

// True of any tensor that does not hold floats. About as fast as a copy.
bool AllFinite(const kernels::Tensor& tensor);

// In row-major order. It is slow, and serves to find the element that failed AllFinite.
double ElementAt(const kernels::Tensor& tensor, int64_t index);

// A flat view of `count` elements. It has no data if the tensor has none.
kernels::Tensor FlatView(const kernels::Tensor& tensor, int64_t first, int64_t count);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_WEIGHTS_FINITE_H_
