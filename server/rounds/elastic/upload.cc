#include "server/rounds/elastic/upload.h"

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

#include "base/compression/codec.h"
#include "base/compression/reduce.h"
#include "base/status.h"
#include "server/rounds/weights/finite.h"

namespace fanfold::server {
namespace {

bool IsMeasured(const Contribution& contribution) {
  return contribution.kind == kStep && contribution.weight != 0;
}

template <typename Sum>
Sum SumOfFloat64Squares(std::span<const double> values) {
  std::array<Sum, 4> sums{};
  size_t i = 0;
  for (; i + 4 <= values.size(); i += 4) {
    for (size_t lane = 0; lane < 4; ++lane) sums[lane] += Sum{values[i + lane]} * values[i + lane];
  }
  for (; i < values.size(); ++i) sums[0] += Sum{values[i]} * values[i];
  return std::accumulate(sums.begin(), sums.end(), Sum{0});
}

// One page of a float tensor's bytes, or what is left of them.
struct DeltaPage {
  base::Compression format() const {
    return delta.encoding != nullptr ? delta.encoding->format : base::Compression::kNone;
  }

  int64_t count() const {
    return delta.encoding != nullptr ? delta.ElementsIn(offset, bytes.size)
                                     : bytes.size / ElementBytes(delta.tensor.dtype);
  }

  // It is finite exactly if all the values are.
  long double SumOfSquares() const {
    if (delta.tensor.dtype != DType::kFloat64)
      return base::SumOfSquares(format(), delta.tensor.dtype, bytes.data.get(), count());
    const std::span values(reinterpret_cast<const double*>(bytes.data.get()), count());
    const auto sum = SumOfFloat64Squares<double>(values);
    return std::isfinite(sum) ? sum : SumOfFloat64Squares<long double>(values);
  }

  std::string DescribeNotFinite() const {
    if (delta.encoding == nullptr) {
      const kernels::Tensor values{delta.tensor.dtype, {count()}, bytes.data};
      int64_t index = 0;
      while (index + 1 < count() && std::isfinite(ElementAt(values, index))) ++index;
      return base::Cat("element ", offset / ElementBytes(values.dtype) + index, " is ",
                       std::isnan(ElementAt(values, index)) ? "NaN" : "infinite");
    }
    const int64_t element = base::PaddedElements(format(), offset) +
                            base::FindNotFinite(format(), bytes.data.get(), count()).value_or(0);
    const std::string how = base::Cat(" NaN or infinite as ", CompressionName(format()));
    if (!IsQuantized(format())) return base::Cat("element ", element, " is", how);
    const int64_t first = element - element % BlockElements(format());
    const int64_t end = std::min(first + BlockElements(format()), delta.layout().size());
    return base::Cat("one of the elements from ", first, " to ", end - 1, " is", how);
  }

  const NamedTensor& delta;
  int64_t offset;
  Bytes bytes;
};

// Adds the squares of whole pages of a delta to `sum`. It goes page by page, so that the sum's bits
// do not depend on the pieces in which the bytes came.
absl::Status AddSquares(const NamedTensor& delta, int64_t offset, const Bytes& bytes,
                        long double& sum) {
  if (!IsFloat(delta.layout().dtype)) return absl::OkStatus();
  for (int64_t at = 0; at < bytes.size; at += base::kPageBytes) {
    const DeltaPage page{
        delta,
        offset + at,
        {{kernels::Buffer(), bytes.data.get() + at}, std::min(base::kPageBytes, bytes.size - at)}};
    sum += page.SumOfSquares();
    if (std::isfinite(sum)) continue;
    return base::Invalid("its delta ", delta.Describe(),
                         " is not finite: ", page.DescribeNotFinite(),
                         ". Nothing that this call gave is counted");
  }
  return absl::OkStatus();
}

absl::Status AddSquaresOfWhole(const NamedTensor& delta, long double& sum) {
  return AddSquares(delta, 0, {delta.tensor.data, delta.tensor.byte_count()}, sum);
}

// Averaged tensors, such as BatchNorm's variances, have a scale of their own, which would drown the
// parameters'.
long double NormOf(const Contribution& step, std::span<const long double> squares) {
  const std::set<std::string_view> average(step.average.begin(), step.average.end());
  long double averaged = 0;
  std::optional<long double> optimized;
  for (size_t i = 0; i < squares.size(); ++i) {
    if (!IsFloat(step.items[i].layout().dtype)) continue;
    const long double sum = squares[IsTied(step.ties, i) ? step.ties[i] : i];
    if (average.contains(step.items[i].name)) {
      averaged += sum;
    } else {
      optimized = optimized.value_or(0) + sum;
    }
  }
  return std::sqrt(optimized.value_or(averaged));
}

}  // namespace

absl::Status AdoptWholeTensors(Contribution& contribution) {
  for (size_t i = 0; i < contribution.items.size(); ++i) {
    NamedTensor& item = contribution.items[i];
    const bool tied = IsTied(contribution.ties, i);
    item.tensor.data = contribution.source->WholeTensor(tied ? contribution.ties[i] : i);
    if (long double sum = 0; item.tensor.data != nullptr && !tied && IsMeasured(contribution))
      FANFOLD_RETURN_IF_ERROR(AddSquaresOfWhole(item, sum));
  }
  return absl::OkStatus();
}

Upload::Upload(HeldContribution held, kernels::BufferPool& pool, std::function<void()> on_progress)
    : held_(std::move(held)), squares_(held_.contribution.items.size()) {
  const Contribution& contribution = held_.contribution;
  std::vector<base::TensorStripes> wanted(contribution.items.size(), NoStripes());
  std::vector<kernels::Buffer> tensors;
  for (size_t i = 0; i < contribution.items.size(); ++i) {
    const NamedTensor& item = contribution.items[i];
    tensors.push_back(item.tensor.data);
    if (IsTied(contribution.ties, i)) continue;
    bytes_ += item.tensor.byte_count();
    if (contribution.source->WholeTensor(i) == nullptr) {
      wanted[i] = {item.tensor.byte_count(), 0, 1};
    } else if (IsMeasured(contribution)) {
      failure_.Update(AddSquaresOfWhole(item, squares_[i]));
    }
  }
  cursor_ = SliceCursor(std::move(wanted));
  auto destination = [tensors = std::move(tensors),
                      &pool](const Slice& stripe) -> absl::StatusOr<Bytes> {
    if (const kernels::Buffer& tensor = tensors[stripe.item])
      return Bytes{tensor}.Subrange(stripe.offset, stripe.length);
    FANFOLD_ASSIGN_OR_RETURN(kernels::Buffer on_its_way_to_disk, pool.Allocate(stripe.length));
    return Bytes{std::move(on_its_way_to_disk), stripe.length};
  };
  SliceSource::Receiver receiver{std::move(destination), std::move(on_progress)};
  // Only bytes that are in order go to the file, so one stalled lane must hold the others back.
  if (held_.file != nullptr) receiver.max_lead_bytes = 4 * base::kStripeBytes;
  contribution.source->Open(receiver);
}

std::optional<absl::Status> Upload::TakeArrived() {
  const absl::MutexLock lock(&mutex_);
  while (failure_.ok() && !cursor_.done()) {
    const Slice next = cursor_.Peek();
    int64_t length = held_.contribution.source->ArrivedBytes(next);
    if (length < next.length) length -= length % base::kPageBytes;
    if (length == 0) return std::nullopt;
    failure_ = Take(cursor_.Take(length));
  }
  return failure_;
}

absl::Status Upload::Take(const Slice& slice) {
  const Contribution& contribution = held_.contribution;
  const NamedTensor& item = contribution.items[slice.item];
  const Bytes bytes = contribution.source->Take(slice);
  if (IsMeasured(contribution))
    FANFOLD_RETURN_IF_ERROR(AddSquares(item, slice.offset, bytes, squares_[slice.item]));
  if (item.tensor.data == nullptr) {
    FANFOLD_RETURN_IF_ERROR(held_.file->Write(held_.offsets[slice.item] + slice.offset,
                                              std::span(bytes.data.get(), slice.length)));
  } else if (std::byte* place = item.tensor.data.get() + slice.offset; place != bytes.data.get()) {
    // A source need not use the destinations that it is offered.
    std::memcpy(place, bytes.data.get(), slice.length);
  }
  contribution.source->Release(slice);
  return absl::OkStatus();
}

HeldContribution Upload::Finish() {
  const absl::MutexLock lock(&mutex_);
  Contribution& contribution = held_.contribution;
  contribution.source = nullptr;
  if (IsMeasured(contribution)) held_.norm = NormOf(contribution, squares_);
  return std::move(held_);
}

}  // namespace fanfold::server
