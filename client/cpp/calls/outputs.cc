#include "client/cpp/calls/outputs.h"

#include <algorithm>

#include "base/shape.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {

void Outputs::Validate(const std::vector<Tensor>& out, size_t results) {
  if (!out.empty() && out.size() != results) {
    FailInvalid("out has ", out.size(), " tensors, but the call has ", results, " results");
  }
  const std::vector<Extent> extents = Outputs(out).extents_;
  for (size_t i = 1; i < extents.size(); ++i) {
    if (extents[i - 1].end <= extents[i].begin) continue;
    const auto [first, second] = std::minmax(extents[i - 1].position, extents[i].position);
    FailInvalid("out[", first, "] and out[", second, "] overlap");
  }
}

Outputs::Outputs(const std::vector<Tensor>& out) {
  for (size_t i = 0; i < out.size(); ++i) {
    const std::span<const std::byte> bytes = out[i].bytes();
    if (!bytes.empty()) extents_.push_back({bytes.data(), bytes.data() + bytes.size(), i});
  }
  std::ranges::sort(extents_, {}, &Extent::begin);
}

bool Outputs::Overlap(const Tensor& tensor) const {
  const std::span<const std::byte> bytes = tensor.bytes();
  const auto next = std::ranges::upper_bound(extents_, bytes.data(), {}, &Extent::end);
  return !bytes.empty() && next != extents_.end() && next->begin < bytes.data() + bytes.size();
}

void RequireFit(const Tensor& out, DType dtype, const Shape& shape) {
  if (out.dtype() == dtype && out.shape() == shape) return;
  FailInvalid("out is ", DTypeName(out.dtype()), " ", base::FormatShape(out.shape()),
              ", but the result is ", DTypeName(dtype), " ", base::FormatShape(shape));
}

}  // namespace fanfold::internal
