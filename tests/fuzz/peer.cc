#include "tests/fuzz/peer.h"

#include "base/compression/format.h"
#include "tests/fuzz/target.h"

namespace fanfold::fuzz {

void Settle(Rig& rig, std::span<const std::shared_ptr<Peer>> peers) {
  for (bool moved = true; moved;) {
    moved = rig.RunAll();
    for (const auto& peer : peers) {
      while (peer->Read()) moved = true;
    }
  }
}

void RequireKnownFailure(int code, const std::string& message) {
  using enum absl::StatusCode;
  constexpr std::array kListed = {kInvalidArgument,    kNotFound,         kResourceExhausted,
                                  kFailedPrecondition, kDeadlineExceeded, kCancelled,
                                  kUnavailable,        kAborted,          kOutOfRange};
  Require(std::ranges::count(kListed, static_cast<absl::StatusCode>(code)) > 0 && !message.empty(),
          "a failure has a listed code and a message", code, ": ", message);
}

int64_t ChunkedBytes(const v1::Tensor& tensor) {
  if (tensor.absent()) return 0;
  const auto dtype = base::ParseDType(tensor.dtype());
  const auto count = base::CheckedElementCount({tensor.shape().data(), tensor.shape().size() + 0U});
  Require(dtype.ok() && count.ok(), "a result has a dtype and a shape", dtype.status(),
          count.status());
  const auto format = static_cast<base::Compression>(tensor.compression());
  Require(base::CompressionFor(format, *dtype, *count) == format, "only the rule's are encoded");
  const int64_t bytes = format == base::Compression::kNone ? *count * ElementBytes(*dtype)
                                                           : base::EncodedBytes(format, *count);
  if (tensor.chunked()) return bytes;
  const int listed = tensor.floats_size() + tensor.ints_size() + tensor.bools_size();
  Require(tensor.raw().size() + tensor.shared().length() + listed * ElementBytes(*dtype) == bytes,
          "a result has all its elements", tensor.name());
  return 0;
}

}  // namespace fanfold::fuzz
