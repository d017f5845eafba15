#include "server/rpc/codec/tensor_codec.h"

#include "kernels/core/numbers.h"

namespace fanfold::server {
namespace {

template <typename T>
std::span<const T> SpanOf(const google::protobuf::RepeatedField<T>& field) {
  return {field.data(), static_cast<size_t>(field.size())};
}

}  // namespace

RegionRange DecodeRange(const v1::SharedRange& given) {
  return {&given.region(), given.offset(), given.length()};
}

TensorArg DecodeTensor(const v1::Tensor& given) {
  TensorArg tensor{.name = given.name(),
                   .dtype = given.dtype(),
                   .shape = SpanOf(given.shape()),
                   .floats = SpanOf(given.floats()),
                   .ints = SpanOf(given.ints()),
                   .bools = SpanOf(given.bools())};
  if (given.has_raw()) {
    tensor.source = TensorArg::Source::kRaw;
    tensor.raw = std::as_bytes(std::span(given.raw()));
  } else if (given.chunked()) {
    tensor.source = TensorArg::Source::kChunked;
  } else if (given.has_shared()) {
    tensor.source = TensorArg::Source::kShared;
    tensor.shared = DecodeRange(given.shared());
  } else if (given.has_resident()) {
    tensor.source = TensorArg::Source::kResident;
    tensor.resident = given.resident();
  } else if (given.source_case() != v1::Tensor::SOURCE_NOT_SET) {
    tensor.source = TensorArg::Source::kInvalid;
  }
  return tensor;
}

void WriteTensorInfo(const ResidentInfo& info, v1::TensorInfo& out) {
  out.set_name(info.name.data(), info.name.size());
  WriteLayout(info.resident->tensor, out);
  out.set_version(info.resident->version);
}

void TensorWriter::Write(OutputTensor output, v1::Tensor& out) {
  out.set_name(std::move(output.name));
  if (output.absent) return out.set_absent(true);
  const kernels::Tensor& tensor = output.tensor;
  const int64_t bytes = tensor.byte_count();
  WriteLayout(tensor, out);
  if (output.shared) {
    out.mutable_shared()->set_region(output.shared->region);
    out.mutable_shared()->set_offset(output.shared->offset);
    out.mutable_shared()->set_length(bytes);
  } else if (as_lists_ && IsFloat(tensor.dtype)) {
    for (double number : kernels::LoadNumbers<double>(tensor)) out.add_floats(number);
  } else if (as_lists_) {
    for (int64_t number : kernels::LoadNumbers<int64_t>(tensor))
      tensor.dtype == DType::kBool ? out.add_bools(number != 0) : out.add_ints(number);
  } else if (chunks_ != nullptr &&
             (bytes >= wire::kSmallestChunked || raw_bytes_ + bytes > wire::kChunkBytes)) {
    out.set_chunked(true);
    chunks_->Add(tensor.bytes(), tensor.data);
  } else {
    out.set_raw(tensor.data.get(), bytes);
    raw_bytes_ += bytes;
  }
}

}  // namespace fanfold::server
