// The shapes that tensors share.

#ifndef FANFOLD_CLIENT_CPP_API_SHAPES_H_
#define FANFOLD_CLIENT_CPP_API_SHAPES_H_

#include <cstddef>
#include <memory>

#include "fanfold/tensor.h"

namespace fanfold::internal {

constexpr size_t kKeptShapes = 16384;

// Thread-safe. The shape lasts at least until this function has been given kKeptShapes other
// shapes.
//
// Tensor::shape gives a reference, which would otherwise dangle in a loop over a temporary's shape.
// An overload for temporaries would stop `&Tensor::shape` from compiling.
std::shared_ptr<const Shape> ShareShape(Shape shape);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_API_SHAPES_H_
