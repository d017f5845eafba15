#include "server/runtime/tensor_input.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/core/numbers.h"

namespace fanfold::server {
namespace {

absl::Status CheckByteCount(const kernels::Tensor& tensor, uint64_t bytes) {
  if (bytes == tensor.byte_count()) return absl::OkStatus();
  return base::Invalid(DTypeName(tensor.dtype), base::FormatShape(tensor.shape), " takes ",
                       tensor.byte_count(), " bytes, but ", bytes, " were given");
}

}  // namespace

absl::StatusOr<kernels::Tensor> DescribeTensor(const TensorArg& given) {
  const size_t listed = given.listed_count();
  const bool is_list = given.source == TensorArg::Source::kList;
  if (listed > std::max({given.floats.size(), given.ints.size(), given.bools.size()}) ||
      (listed > 0 && !is_list)) {
    return base::Invalid("its elements are given in more than one way");
  }
  FANFOLD_RETURN_IF_ERROR(base::CheckedElementCount(given.shape).status());
  kernels::Tensor tensor{DType::kInt64, {given.shape.begin(), given.shape.end()}};
  if (given.dtype.empty() && is_list) {
    if (!given.floats.empty()) tensor.dtype = DType::kFloat64;
    if (!given.bools.empty()) tensor.dtype = DType::kBool;
  } else {
    FANFOLD_ASSIGN_OR_RETURN(tensor.dtype, base::ParseDType(given.dtype));
  }
  return tensor;
}

absl::Status FindSharedTensor(const RegionRange& range, kernels::Tensor& tensor,
                              const Regions& regions) {
  FANFOLD_ASSIGN_OR_RETURN(tensor.data, regions.Find(*range.region, range.offset, range.length));
  if (range.offset % ElementBytes(tensor.dtype) != 0)
    return base::Invalid("offset ", range.offset, " is not aligned for ", DTypeName(tensor.dtype));
  return CheckByteCount(tensor, range.length);
}

absl::Status ReceiveTensor(const TensorArg& given, kernels::Tensor& tensor,
                           base::ChunkReceiver* upload, kernels::BufferPool& pool,
                           const Regions& regions) {
  using Source = TensorArg::Source;
  if (given.source == Source::kShared) return FindSharedTensor(given.shared, tensor, regions);
  if (given.source == Source::kRaw) {
    FANFOLD_RETURN_IF_ERROR(CheckByteCount(tensor, given.raw.size()));
  } else if (given.source == Source::kChunked) {
    if (upload == nullptr) return base::Invalid("a chunked tensor needs the Stream call");
  } else if (given.source != Source::kList) {
    return base::Invalid("its elements must be raw, chunked, shared or a typed list");
  } else if (given.listed_count() != tensor.size()) {
    return base::Invalid("shape ", base::FormatShape(tensor.shape), " has ", tensor.size(),
                         " elements, but ", given.listed_count(), " were given");
  }

  FANFOLD_ASSIGN_OR_RETURN(tensor.data, pool.Allocate(tensor.byte_count()));
  std::byte* out = tensor.data.get();
  if (given.source == Source::kRaw) std::copy(given.raw.begin(), given.raw.end(), out);
  if (given.source == Source::kChunked) upload->Expect(tensor.bytes());
  if (!given.floats.empty()) return kernels::StoreNumbers(given.floats, tensor.dtype, out);
  if (!given.ints.empty()) return kernels::StoreNumbers(given.ints, tensor.dtype, out);
  if (!given.bools.empty()) return kernels::StoreNumbers(given.bools, tensor.dtype, out);
  return absl::OkStatus();
}

}  // namespace fanfold::server
