#include "server/rounds/elastic/upload.h"

#include <cmath>

#include "base/status.h"
#include "server/rounds/elastic/finite.h"

namespace fanfold::server {
namespace {

bool MustBeFinite(const Contribution& contribution) {
  return contribution.kind == RoundKind::kStep && contribution.weight != 0;
}

absl::Status CheckDelta(const NamedTensor& delta, int64_t first, int64_t count) {
  if (AllFinite(FlatView(delta.tensor, first, count))) return absl::OkStatus();
  while (std::isfinite(ElementAt(delta.tensor, first))) ++first;
  return base::Invalid("its delta ", delta.Describe(), " is not finite: element ", first, " is ",
                       std::isnan(ElementAt(delta.tensor, first)) ? "NaN" : "infinite",
                       ". Nothing that this call gave is counted");
}

}  // namespace

absl::Status CheckHeldDeltas(const Contribution& contribution) {
  if (!MustBeFinite(contribution)) return absl::OkStatus();
  for (const Contribution::Item& item : contribution.items) {
    if (item.source == Contribution::Item::Source::kHeld)
      FANFOLD_RETURN_IF_ERROR(CheckDelta(item, 0, item.tensor.size()));
  }
  return absl::OkStatus();
}

Upload::Upload(const Contribution& contribution) {
  for (const Contribution::Item& item : contribution.items) {
    if (item.source != Contribution::Item::Source::kChunked) continue;
    receiver_.Expect(item.tensor.bytes());
    if (MustBeFinite(contribution)) deltas_.push_back({item.name, item.tensor});
  }
}

absl::Status Upload::Receive(base::ChunkSource& chunk) {
  unchecked_bytes_ += static_cast<int64_t>(chunk.size());
  if (!receiver_.Receive(chunk).ok()) {
    return base::Invalid(
        "its chunks came before it was accepted, or hold more than its shapes declare");
  }
  for (; next_delta_ < deltas_.size(); ++next_delta_, next_element_ = 0) {
    const NamedTensor& delta = deltas_[next_delta_];
    const int64_t element_bytes = ElementBytes(delta.tensor.dtype);
    const int64_t count =
        std::min(unchecked_bytes_ / element_bytes, delta.tensor.size() - next_element_);
    FANFOLD_RETURN_IF_ERROR(CheckDelta(delta, next_element_, count));
    unchecked_bytes_ -= count * element_bytes;
    next_element_ += count;
    if (next_element_ < delta.tensor.size()) break;
  }
  return absl::OkStatus();
}

}  // namespace fanfold::server
