// Tensors and attributes between their wire form and memory.

#ifndef FANFOLD_SERVER_RPC_TENSOR_CODEC_H_
#define FANFOLD_SERVER_RPC_TENSOR_CODEC_H_

#include "absl/status/statusor.h"
#include "fanfold/v1/runtime.pb.h"
#include "proto/wire/chunks.h"
#include "server/rpc/services.h"

namespace fanfold::server {

kernels::Attribute DecodeAttribute(const v1::Attribute& given);

template <typename Message>
void WriteLayout(const kernels::Tensor& tensor, Message& out) {
  const std::string_view dtype = DTypeName(tensor.dtype);
  out.set_dtype(dtype.data(), dtype.size());
  out.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
}

// The dtype and shape alone, checked. A plain number is described as it is held.
absl::StatusOr<kernels::Tensor> DescribeTensor(const v1::Tensor& given);

// Whether its elements are given in a typed list, or it has none and no other source.
bool IsTypedList(const v1::Tensor& given);

// False for one that gives only its name, dtype and shape.
bool HasElements(const v1::Tensor& given);

// Gives a described tensor its memory. A chunked one is filled later, through `upload`, which is
// null where there is no stream. A shared one stays in the client's region.
absl::Status ReceiveTensor(const v1::Tensor& given, kernels::Tensor& tensor,
                           base::ChunkReceiver* upload, Services& services);

// A result, and where the client finds it.
struct Outgoing {
  struct Shared {
    std::string region;
    uint64_t offset = 0;
    kernels::Buffer memory;
  };

  std::string name;
  bool absent = false;
  kernels::Tensor tensor;
  std::optional<Shared> shared;
};

// Hands out RunRequest.output_space.
class OutputSpace {
 public:
  absl::Status Open(const v1::SharedRange& range, Services& services);
  std::span<std::byte> bytes() const { return {start_.memory.get(), length_}; }

  // Nothing if a tensor of that size is too small to be worth it, or does not fit.
  std::optional<Outgoing::Shared> Take(int64_t bytes);

 private:
  Outgoing::Shared start_;
  size_t length_ = 0, used_ = 0;
};

// Writes the results of one reply.
class TensorWriter {
 public:
  TensorWriter(bool as_lists, bool on_stream) : as_lists_(as_lists), on_stream_(on_stream) {}

  // Fails if, with those before it, the result would not fit in a message. It needs no data.
  absl::Status CheckFits(const Outgoing& result);

  // An upper bound on the size of the reply's message, for the results given to CheckFits. It
  // leaves out the up to 1 MiB of small raw tensors that a stream sends inside the message.
  int64_t message_bytes() const { return promised_; }

  void Write(Outgoing result, v1::Tensor& out, wire::ChunkSender& chunks);

 private:
  const bool as_lists_, on_stream_;
  int64_t promised_ = 0, written_ = 0;
};

void WriteTensorInfo(const std::string& name, const Resident& resident, v1::TensorInfo& out);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_TENSOR_CODEC_H_
