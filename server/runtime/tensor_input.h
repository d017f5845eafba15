// Checks a tensor that a client gave, and finds or fills its memory.

#ifndef FANFOLD_SERVER_RUNTIME_TENSOR_INPUT_H_
#define FANFOLD_SERVER_RUNTIME_TENSOR_INPUT_H_

#include "absl/status/statusor.h"
#include "base/chunk_receiver.h"
#include "server/runtime/calls.h"
#include "server/transport/regions.h"

namespace fanfold::server {

// Returns the checked dtype and shape, with no data. Plain numbers are float64, int64 or bool.
absl::StatusOr<kernels::Tensor> DescribeTensor(const TensorArg& given);

// Sets the data of a tensor from DescribeTensor. A shared tensor stays in the client's region, and
// any other gets memory from `pool`. A chunked one is filled later through `upload`, which is null
// where there is no stream.
absl::Status ReceiveTensor(const TensorArg& given, kernels::Tensor& tensor,
                           base::ChunkReceiver* upload, kernels::BufferPool& pool,
                           const Regions& regions);

// ReceiveTensor for a tensor that is known to be shared.
absl::Status FindSharedTensor(const RegionRange& range, kernels::Tensor& tensor,
                              const Regions& regions);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RUNTIME_TENSOR_INPUT_H_
