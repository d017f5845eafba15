// Converts tensors between their messages and the structs of server/runtime.

#ifndef FANFOLD_SERVER_RPC_CODEC_TENSOR_CODEC_H_
#define FANFOLD_SERVER_RPC_CODEC_TENSOR_CODEC_H_

#include "fanfold/v1/tensor.pb.h"
#include "proto/wire/chunks.h"
#include "server/runtime/calls.h"

namespace fanfold::server {

// Each returns a view of `given`, and checks nothing.
RegionRange DecodeRange(const v1::SharedRange& given);
TensorArg DecodeTensor(const v1::Tensor& given);

// Writes the dtype and shape to a Tensor or a TensorInfo.
template <typename Message>
void WriteLayout(const kernels::Tensor& tensor, Message& out) {
  const std::string_view dtype = DTypeName(tensor.dtype);
  out.set_dtype(dtype.data(), dtype.size());
  out.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
}

void WriteTensorInfo(const ResidentInfo& info, v1::TensorInfo& out);

// Writes the tensors of one reply, in the forms that ReplySize has allowed for.
class TensorWriter {
 public:
  // `chunks` takes the large tensors. It is null for a unary call, whose message holds them all.
  TensorWriter(bool as_lists, wire::ChunkSender* chunks) : as_lists_(as_lists), chunks_(chunks) {}

  void Write(OutputTensor output, v1::Tensor& out);

 private:
  const bool as_lists_;
  wire::ChunkSender* const chunks_;
  int64_t raw_bytes_ = 0;  // Written into the message so far.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_TENSOR_CODEC_H_
