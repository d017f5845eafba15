// What a round gives back. RoundResult in rounds.proto gives the meanings.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_ROUND_OUTPUT_H_
#define FANFOLD_SERVER_ROUNDS_CORE_ROUND_OUTPUT_H_

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/compression/format.h"
#include "base/shape.h"
#include "base/status.h"
#include "kernels/core/buffer_pool.h"
#include "kernels/core/tensor.h"

namespace fanfold::server {

// A compressed tensor is its encoded bytes, as a flat uint8 tensor, to all that counts, stripes or
// moves them. Only the arithmetic and the messages look at what the bytes stand for.
struct NamedTensor {
  struct Encoding {
    base::Compression format;
    kernels::Tensor layout;  // It has no data.
  };

  // The dtype and shape that the workers know.
  const kernels::Tensor& layout() const { return encoding != nullptr ? encoding->layout : tensor; }

  // Makes a tensor that has no data yet an encoded one, if the format applies to it.
  void Compress(base::Compression format) {
    const int64_t size = tensor.size();
    if (base::CompressionFor(format, tensor.dtype, size) == base::Compression::kNone) return;
    encoding = std::make_shared<const Encoding>(Encoding{format, std::move(tensor)});
    tensor = {DType::kUInt8, {base::EncodedBytes(format, size)}};
  }

  // The encoded bytes from the page that starts at this element on.
  kernels::Buffer EncodedFrom(int64_t element) const {
    return {tensor.data, tensor.data.get() + base::EncodedBytes(encoding->format, element)};
  }

  // How many elements a run of whole pages of the encoded bytes holds.
  int64_t ElementsIn(int64_t offset, int64_t length) const {
    return std::min(base::PaddedElements(encoding->format, length),
                    layout().size() - base::PaddedElements(encoding->format, offset));
  }

  bool HasLayoutOf(const NamedTensor& other) const {
    return layout().dtype == other.layout().dtype && layout().shape == other.layout().shape &&
           (encoding == nullptr) == (other.encoding == nullptr);
  }

  // Such as "float32[2,3] 'bias'".
  std::string Describe() const {
    return base::Cat(DTypeName(layout().dtype), base::FormatShape(layout().shape),
                     name.empty() ? "" : " " + base::Quote(name));
  }

  std::string name;
  kernels::Tensor tensor;
  std::shared_ptr<const Encoding> encoding;  // Null unless the tensor is compressed.
};

// Whether Contribution.ties or RoundResult.ties gives that tensor an earlier one's elements.
inline bool IsTied(std::span<const uint32_t> ties, size_t item) {
  return item < ties.size() && ties[item] != item;
}

// Ranks that get the same result use one RoundOutput.
struct RoundOutput {
  int64_t byte_count() const {
    int64_t bytes = 0;
    for (const NamedTensor& item : items) bytes += item.tensor.byte_count();
    return bytes;
  }

  // An elastic round's tensors have their data. A strict round's have none, since their bytes go
  // to the sinks slice by slice.
  std::vector<NamedTensor> items;
  std::vector<int> contributors;
  uint64_t step = 0, weights_version = 0;
  std::optional<uint64_t> counted_tag;
  std::chrono::microseconds lateness{};  // Of a worker that the round did not count.
  std::string warning;                   // For the worker's user, unless it is empty.

  // After a compressed step: what takes the place of `items` for a worker that holds the weights of
  // `start_version`. A weight that has no encoded difference is whole.
  std::vector<NamedTensor> differences;
  uint64_t start_version = 0;

  // In the answer to a probe.
  int peer = 0;
  uint64_t match = 0;
  std::string tree;
  std::shared_ptr<kernels::BufferPool::Reservation> memory;

  // In the answer to a probe, and in an elastic result.
  std::vector<uint32_t> ties;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_ROUND_OUTPUT_H_
