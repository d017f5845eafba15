#include "server/runtime/reply_size.h"

#include <bit>

#include "base/message_sizes.h"
#include "base/status.h"
#include "base/units.h"

namespace fanfold::server {
namespace {

constexpr int64_t kLongestVarint = 10;

int64_t VarintBytes(uint64_t value) {
  return (static_cast<int>(std::bit_width(value | 1)) + 6) / 7;
}

// The size in a message of a field whose content takes `bytes`: a tag, a length and the content.
int64_t FieldBytes(int64_t bytes) { return 1 + VarintBytes(bytes) + bytes; }

int64_t FieldBytes(std::span<const std::string> texts) {
  int64_t bytes = 0;
  for (const std::string& text : texts) bytes += FieldBytes(std::ssize(text));
  return bytes;
}

int64_t FieldBytes(const kernels::Explanation::Kernel& kernel) {
  int64_t shape_bytes = 0;
  for (const int64_t extent : kernel.shape) shape_bytes += VarintBytes(extent);
  return FieldBytes(FieldBytes(std::ssize(kernel.kind)) + FieldBytes(shape_bytes) +
                    FieldBytes(kernel.nodes) + FieldBytes(std::ssize(kernel.summary)));
}

}  // namespace

absl::Status ReplySize::AddOutput(const OutputTensor& output) {
  const kernels::Tensor& tensor = output.tensor;
  if (!output.shared && as_lists_)
    bytes_ += (IsFloat(tensor.dtype) ? 8 : kLongestVarint) * tensor.size();
  if (!output.shared && !as_lists_ && !on_stream_) bytes_ += tensor.byte_count();
  return AddHeader(output.name, tensor);
}

absl::Status ReplySize::AddHeader(std::string_view name, const kernels::Tensor& tensor) {
  bytes_ += 64 + name.size() + kLongestVarint * tensor.shape.size();
  // A stream's message may also hold other replies, and small results in place of chunks.
  if (bytes_ + (on_stream_ ? 2 * base::kChunkBytes : 0) <= base::kMaxMessageBytes)
    return absl::OkStatus();
  return absl::ResourceExhaustedError(
      base::Cat("the result ", DTypeName(tensor.dtype), base::FormatShape(tensor.shape),
                " takes the response past the limit of ", base::FormatBytes(base::kMaxMessageBytes),
                " for one message; the Stream call carries raw tensors of any size"));
}

absl::StatusOr<int64_t> ExplanationReplyBytes(const kernels::Explanation& explanation) {
  int64_t message_bytes = FieldBytes(explanation.folded) + FieldBytes(explanation.dead) +
                          FieldBytes(std::ssize(explanation.text)) +
                          FieldBytes(std::ssize(explanation.dot)) + 1 + kLongestVarint;
  size_t struct_bytes = sizeof(std::string) * (explanation.folded.size() + explanation.dead.size());
  for (const kernels::Explanation::Kernel& kernel : explanation.kernels) {
    message_bytes += FieldBytes(kernel);
    struct_bytes += sizeof(kernel) + sizeof(std::string) * kernel.nodes.size();
  }
  if (message_bytes > base::kMaxMessageBytes - base::kChunkBytes / 2) {
    return absl::ResourceExhaustedError("the explanation is over the message limit of " +
                                        base::FormatBytes(base::kMaxMessageBytes));
  }
  return message_bytes + static_cast<int64_t>(struct_bytes);
}

}  // namespace fanfold::server
