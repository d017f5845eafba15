#include "server/rounds/elastic/upload.h"

#include <cmath>
#include <cstring>

#include "base/compression/codec.h"
#include "base/status.h"
#include "server/rounds/elastic/finite.h"

namespace fanfold::server {
namespace {

// The bytes of a tensor that can be checked by themselves: a page, or an element.
int64_t UnitBytes(const NamedTensor& item) {
  return item.encoding != nullptr ? base::kPageBytes : ElementBytes(item.tensor.dtype);
}

// Each of these says what is not finite among some whole units of a tensor's bytes, if anything.
std::optional<std::string> FindBadElement(const kernels::Tensor& tensor, int64_t offset,
                                          int64_t length) {
  int64_t first = offset / ElementBytes(tensor.dtype);
  if (AllFinite(FlatView(tensor, first, length / ElementBytes(tensor.dtype)))) return std::nullopt;
  while (std::isfinite(ElementAt(tensor, first))) ++first;
  return base::Cat("element ", first, " is ",
                   std::isnan(ElementAt(tensor, first)) ? "NaN" : "infinite");
}

std::optional<std::string> FindBadEncoded(const NamedTensor& item, int64_t offset, int64_t length) {
  const base::Compression format = item.encoding->format;
  const std::optional<int64_t> found =
      base::FindNotFinite(format, item.tensor.data.get() + offset, item.ElementsIn(offset, length));
  if (!found) return std::nullopt;
  const int64_t element = base::PaddedElements(format, offset) + *found;
  const std::string how = base::Cat(" NaN or infinite as ", CompressionName(format));
  if (!IsQuantized(format)) return base::Cat("element ", element, " is", how);
  const int64_t first = element - element % BlockElements(format);
  const int64_t end = std::min(first + BlockElements(format), item.layout().size());
  return base::Cat("one of the elements from ", first, " to ", end - 1, " is", how);
}

absl::Status CheckDelta(const Contribution& contribution, const NamedTensor& delta, int64_t offset,
                        int64_t length) {
  if (contribution.kind != kStep || contribution.weight == 0) return absl::OkStatus();
  const std::optional<std::string> bad = delta.encoding != nullptr
                                             ? FindBadEncoded(delta, offset, length)
                                             : FindBadElement(delta.tensor, offset, length);
  if (!bad) return absl::OkStatus();
  return base::Invalid("its delta ", delta.Describe(), " is not finite: ", *bad,
                       ". Nothing that this call gave is counted");
}

}  // namespace

absl::Status AdoptWholeTensors(Contribution& contribution) {
  for (size_t i = 0; i < contribution.items.size(); ++i) {
    NamedTensor& item = contribution.items[i];
    item.tensor.data = contribution.source->WholeTensor(i);
    if (item.tensor.data != nullptr)
      FANFOLD_RETURN_IF_ERROR(CheckDelta(contribution, item, 0, item.tensor.byte_count()));
  }
  return absl::OkStatus();
}

absl::StatusOr<Upload> Upload::Start(Contribution& contribution, kernels::BufferPool& pool,
                                     std::function<void()> on_progress) {
  std::vector<base::TensorStripes> wanted;
  for (size_t i = 0; i < contribution.items.size(); ++i) {
    const kernels::Tensor& tensor = contribution.items[i].tensor;
    const bool comes = tensor.data == nullptr && !IsTied(contribution.ties, i);
    wanted.push_back(comes ? base::TensorStripes(tensor.byte_count(), 0, 1) : NoStripes());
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
    int64_t length = source.ArrivedBytes(next);
    if (length < next.length) length -= length % UnitBytes(item);
    if (length == 0) break;
    const Slice slice = cursor_.Take(length);
    const Bytes bytes = source.Take(slice);
    // A source need not use the destinations that it is offered.
    std::byte* place = item.tensor.data.get() + slice.offset;
    if (bytes.data.get() != place) std::memcpy(place, bytes.data.get(), slice.length);
    source.Release(slice);
    FANFOLD_RETURN_IF_ERROR(CheckDelta(contribution, item, slice.offset, slice.length));
  }
  return absl::OkStatus();
}

absl::Status AllocateItems(Contribution& contribution, kernels::BufferPool& pool) {
  std::vector<NamedTensor>& items = contribution.items;
  int64_t bytes = 0;
  for (size_t i = 0; i < items.size(); ++i)
    bytes +=
        items[i].tensor.data || IsTied(contribution.ties, i) ? 0 : items[i].tensor.byte_count();
  // Steps and checkpoints do their work for each name, so ties lift no limit.
  const int64_t untied = contribution.byte_count();
  FANFOLD_RETURN_IF_ERROR(pool.CheckRoom(untied > pool.limit_bytes() ? untied : bytes));
  for (size_t i = 0; i < items.size(); ++i) {
    kernels::Tensor& tensor = items[i].tensor;
    if (IsTied(contribution.ties, i)) tensor.data = items[contribution.ties[i]].tensor.data;
    if (tensor.data != nullptr) continue;
    FANFOLD_ASSIGN_OR_RETURN(tensor.data, pool.Allocate(tensor.byte_count()));
  }
  return absl::OkStatus();
}

}  // namespace fanfold::server
