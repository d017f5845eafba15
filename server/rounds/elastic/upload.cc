#include "server/rounds/elastic/upload.h"

#include <cmath>
#include <cstring>

#include "base/status.h"
#include "server/rounds/elastic/finite.h"

namespace fanfold::server {
namespace {

// Checks `count` elements of one of the contribution's tensors, from the element `first` on.
absl::Status CheckDelta(const Contribution& contribution, const NamedTensor& delta, int64_t first,
                        int64_t count) {
  if (contribution.kind != kStep || contribution.weight == 0) return absl::OkStatus();
  if (AllFinite(FlatView(delta.tensor, first, count))) return absl::OkStatus();
  while (std::isfinite(ElementAt(delta.tensor, first))) ++first;
  return base::Invalid("its delta ", delta.Describe(), " is not finite: element ", first, " is ",
                       std::isnan(ElementAt(delta.tensor, first)) ? "NaN" : "infinite",
                       ". Nothing that this call gave is counted");
}

}  // namespace

absl::Status AdoptWholeTensors(Contribution& contribution) {
  for (size_t i = 0; i < contribution.items.size(); ++i) {
    NamedTensor& item = contribution.items[i];
    item.tensor.data = contribution.source->WholeTensor(i);
    if (item.tensor.data != nullptr)
      FANFOLD_RETURN_IF_ERROR(CheckDelta(contribution, item, 0, item.tensor.size()));
  }
  return absl::OkStatus();
}

absl::StatusOr<Upload> Upload::Start(Contribution& contribution, kernels::BufferPool& pool,
                                     std::function<void()> on_progress) {
  std::vector<base::TensorStripes> wanted;
  for (const auto& [name, tensor] : contribution.items) {
    wanted.push_back(tensor.data == nullptr ? base::TensorStripes(tensor.byte_count(), 0, 1)
                                            : NoStripes());
  }
  FANFOLD_RETURN_IF_ERROR(AllocateItems(contribution, pool));
  std::vector<kernels::Buffer> tensors;
  for (const NamedTensor& item : contribution.items) tensors.push_back(item.tensor.data);
  auto destination = [tensors = std::move(tensors)](const Slice& stripe) -> absl::StatusOr<Bytes> {
    return Bytes{tensors[stripe.item]}.Subrange(stripe.offset, stripe.length);
  };
  contribution.source->Open({std::move(destination), std::move(on_progress)});
  return Upload(SliceCursor(std::move(wanted)));
}

absl::Status Upload::TakeArrived(const Contribution& contribution) {
  SliceSource& source = *contribution.source;
  while (!done()) {
    const Slice next = cursor_.Peek();
    const NamedTensor& item = contribution.items[next.item];
    const int64_t element_bytes = ElementBytes(item.tensor.dtype);
    const int64_t count = source.ArrivedBytes(next) / element_bytes;
    if (count == 0) break;
    const Slice slice = cursor_.Take(count * element_bytes);
    const Bytes bytes = source.Take(slice);
    // A source need not use the destinations that it is offered.
    std::byte* place = item.tensor.data.get() + slice.offset;
    if (bytes.data.get() != place) std::memcpy(place, bytes.data.get(), slice.length);
    source.Release(slice);
    FANFOLD_RETURN_IF_ERROR(CheckDelta(contribution, item, slice.offset / element_bytes, count));
  }
  return absl::OkStatus();
}

absl::Status AllocateItems(Contribution& contribution, kernels::BufferPool& pool) {
  int64_t bytes = 0;
  for (const NamedTensor& item : contribution.items)
    bytes += item.tensor.data ? 0 : item.tensor.byte_count();
  FANFOLD_RETURN_IF_ERROR(pool.CheckRoom(bytes));
  for (NamedTensor& item : contribution.items) {
    if (item.tensor.data != nullptr) continue;
    FANFOLD_ASSIGN_OR_RETURN(item.tensor.data, pool.Allocate(item.tensor.byte_count()));
  }
  return absl::OkStatus();
}

}  // namespace fanfold::server
