// Conversions between the client's types and the protocol's, which calls and rounds both use.

#ifndef FANFOLD_CLIENT_CPP_CALLS_CODEC_H_
#define FANFOLD_CLIENT_CPP_CALLS_CODEC_H_

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/cpp/memory/region.h"
#include "fanfold/operand.h"
#include "fanfold/v1/runtime.pb.h"

namespace fanfold::internal {

// A shared region, and the token by which one server knows it.
struct AttachedRegion {
  std::shared_ptr<Region> memory;
  std::string token;
};

// Rounds a size up to the alignment that the server gives results in an output space. The client
// aligns its staging copies in the same way.
constexpr size_t AlignedSize(size_t size) { return (size + 63) / 64 * 64; }

void WriteAttribute(const Attribute& attribute, v1::Attribute& out);

// Writes the tensor's dtype and shape.
void WriteHeader(const Tensor& tensor, v1::Tensor& out);

// Writes where `bytes` lie in the region.
void WriteRange(const AttachedRegion& region, std::span<const std::byte> bytes,
                v1::SharedRange& out);

Resident DecodeResident(const v1::TensorInfo& info);

template <typename Repeated>
auto ToVector(const Repeated& repeated) {
  return std::vector(repeated.begin(), repeated.end());
}

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_CODEC_H_
