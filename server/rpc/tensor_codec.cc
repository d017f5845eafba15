#include "server/rpc/tensor_codec.h"

#include <cstring>

#include "base/status.h"
#include "base/units.h"
#include "kernels/core/numbers.h"
#include "proto/wire/transport.h"

namespace fanfold::server {
namespace {

template <typename T>
std::span<const T> SpanOf(const google::protobuf::RepeatedField<T>& field) {
  return {field.data(), static_cast<size_t>(field.size())};
}

int ListedCount(const v1::Tensor& given) {
  return given.floats_size() + given.ints_size() + given.bools_size();
}

std::string Outline(const kernels::Tensor& tensor) {
  return base::Cat(DTypeName(tensor.dtype), base::FormatShape(tensor.shape));
}

absl::Status CheckByteCount(const kernels::Tensor& tensor, uint64_t bytes) {
  if (bytes == tensor.byte_count()) return absl::OkStatus();
  return base::Invalid(Outline(tensor), " takes ", tensor.byte_count(), " bytes, but ", bytes,
                       " were given");
}

}  // namespace

kernels::Attribute DecodeAttribute(const v1::Attribute& given) {
  switch (given.value_case()) {
    case v1::Attribute::kInteger:
      return {given.name(), given.integer()};
    case v1::Attribute::kNumber:
      return {given.name(), given.number()};
    case v1::Attribute::kFlag:
      return {given.name(), given.flag()};
    case v1::Attribute::kText:
      return {given.name(), given.text()};
    default:
      return {given.name(), kernels::Shape(given.ints().begin(), given.ints().end())};
  }
}

bool IsTypedList(const v1::Tensor& given) {
  return given.source_case() == v1::Tensor::SOURCE_NOT_SET;
}

bool HasElements(const v1::Tensor& given) { return !IsTypedList(given) || ListedCount(given) > 0; }

absl::StatusOr<kernels::Tensor> DescribeTensor(const v1::Tensor& given) {
  const int listed = ListedCount(given);
  if (listed > std::max({given.floats_size(), given.ints_size(), given.bools_size()}) ||
      (listed > 0 && !IsTypedList(given))) {
    return base::Invalid("its elements are given in more than one way");
  }
  FANFOLD_RETURN_IF_ERROR(base::CheckedElementCount(SpanOf(given.shape())).status());
  kernels::Tensor tensor{DType::kInt64, {given.shape().begin(), given.shape().end()}};
  if (given.dtype().empty() && IsTypedList(given)) {
    if (given.floats_size() > 0) tensor.dtype = DType::kFloat64;
    if (given.bools_size() > 0) tensor.dtype = DType::kBool;
  } else {
    FANFOLD_ASSIGN_OR_RETURN(tensor.dtype, base::ParseDType(given.dtype()));
  }
  return tensor;
}

absl::Status ReceiveTensor(const v1::Tensor& given, kernels::Tensor& tensor,
                           base::ChunkReceiver* upload, Services& services) {
  if (given.has_shared()) {
    const v1::SharedRange& range = given.shared();
    FANFOLD_ASSIGN_OR_RETURN(tensor.data,
                             services.regions.Find(range.region(), range.offset(), range.length()));
    if (range.offset() % ElementBytes(tensor.dtype) != 0)
      return base::Invalid("offset ", range.offset(), " is not aligned for ",
                           DTypeName(tensor.dtype));
    return CheckByteCount(tensor, range.length());
  }
  if (given.has_raw()) {
    FANFOLD_RETURN_IF_ERROR(CheckByteCount(tensor, given.raw().size()));
  } else if (given.chunked()) {
    if (upload == nullptr) return base::Invalid("a chunked tensor needs the Stream call");
  } else if (!IsTypedList(given)) {
    return base::Invalid("its elements must be raw, chunked, shared or a typed list");
  } else if (ListedCount(given) != tensor.size()) {
    return base::Invalid("shape ", base::FormatShape(tensor.shape), " has ", tensor.size(),
                         " elements, but ", ListedCount(given), " were given");
  }

  FANFOLD_ASSIGN_OR_RETURN(tensor.data, services.pool.Allocate(tensor.byte_count()));
  std::byte* out = tensor.data.get();
  if (given.has_raw()) std::memcpy(out, given.raw().data(), given.raw().size());
  if (given.chunked()) upload->Expect(tensor.bytes());
  if (given.floats_size() > 0)
    return kernels::StoreNumbers(SpanOf(given.floats()), tensor.dtype, out);
  if (given.ints_size() > 0) return kernels::StoreNumbers(SpanOf(given.ints()), tensor.dtype, out);
  if (given.bools_size() > 0)
    return kernels::StoreNumbers(SpanOf(given.bools()), tensor.dtype, out);
  return absl::OkStatus();
}

absl::Status OutputSpace::Open(const v1::SharedRange& range, Services& services) {
  absl::StatusOr<kernels::Buffer> memory =
      services.regions.Find(range.region(), range.offset(), range.length());
  FANFOLD_RETURN_IF_ERROR(base::Annotate(memory.status(), "output_space"));
  start_ = {range.region(), range.offset(), *std::move(memory)};
  length_ = range.length();
  return absl::OkStatus();
}

std::optional<Outgoing::Shared> OutputSpace::Take(int64_t bytes) {
  const size_t begin = kernels::RoundUp(start_.offset + used_, 64) - start_.offset;
  if (bytes < wire::kSmallestChunked || begin + bytes > length_) return std::nullopt;
  used_ = begin + bytes;
  return Outgoing::Shared{
      start_.region, start_.offset + begin, {start_.memory, start_.memory.get() + begin}};
}

absl::Status TensorWriter::CheckFits(const Outgoing& result) {
  constexpr int64_t kLongestVarint = 10;
  promised_ += 64 + result.name.size() + kLongestVarint * result.tensor.shape.size();
  if (!result.shared && as_lists_)
    promised_ += (IsFloat(result.tensor.dtype) ? 8 : kLongestVarint) * result.tensor.size();
  if (!result.shared && !as_lists_ && !on_stream_) promised_ += result.tensor.byte_count();
  // A stream's message may also hold other replies, and small results in place of chunks.
  if (promised_ + (on_stream_ ? 2 * wire::kChunkBytes : 0) <= wire::kMaxMessageBytes)
    return absl::OkStatus();
  return absl::ResourceExhaustedError(
      base::Cat("the result ", Outline(result.tensor), " takes the response past the limit of ",
                base::FormatBytes(wire::kMaxMessageBytes),
                " for one message; the Stream call carries raw tensors of any size"));
}

void TensorWriter::Write(Outgoing result, v1::Tensor& out, wire::ChunkSender& chunks) {
  out.set_name(std::move(result.name));
  if (result.absent) return out.set_absent(true);
  const kernels::Tensor& tensor = result.tensor;
  const int64_t bytes = tensor.byte_count();
  WriteLayout(tensor, out);
  if (result.shared) {
    out.mutable_shared()->set_region(result.shared->region);
    out.mutable_shared()->set_offset(result.shared->offset);
    out.mutable_shared()->set_length(bytes);
  } else if (as_lists_ && IsFloat(tensor.dtype)) {
    for (double number : kernels::LoadNumbers<double>(tensor)) out.add_floats(number);
  } else if (as_lists_) {
    for (int64_t number : kernels::LoadNumbers<int64_t>(tensor))
      tensor.dtype == DType::kBool ? out.add_bools(number != 0) : out.add_ints(number);
  } else if (on_stream_ &&
             (bytes >= wire::kSmallestChunked || written_ + bytes > wire::kChunkBytes)) {
    out.set_chunked(true);
    chunks.Add(tensor.bytes(), tensor.data);
  } else {
    out.set_raw(tensor.data.get(), bytes);
    written_ += bytes;
  }
}

void WriteTensorInfo(const std::string& name, const Resident& resident, v1::TensorInfo& out) {
  out.set_name(name);
  WriteLayout(resident.tensor, out);
  out.set_version(resident.version);
}

}  // namespace fanfold::server
