#include "client/cpp/memory/memory.h"

#include "base/copy.h"
#include "base/shape.h"
#include "client/cpp/fail.h"
#include "proto/wire/chunks.h"

namespace fanfold::internal {
namespace {

constexpr size_t kMaxBufferBytes = size_t{4} << 30;
constexpr size_t kMaxBuffers = 1024;

// Each shared region holds a file descriptor, and a process is usually allowed 1,024.
constexpr size_t kMaxRegions = 256;

constexpr size_t kMaxRemembered = 4096;

}  // namespace

Memory::Memory(size_t server_limit)
    : buffers_(std::make_shared<Pool>(Region::Kind::kPrivate, kMaxBufferBytes, kMaxBuffers)),
      regions_(std::make_shared<Pool>(Region::Kind::kShared, server_limit / 4, kMaxRegions)) {}

Tensor Memory::Allocate(DType dtype, Shape shape) {
  const size_t size = OrThrow(base::CheckedByteCount(dtype, shape));
  const auto region = size < wire::kSmallestChunked ? nullptr : buffers_->Take(size);
  if (region == nullptr) return Tensor::Empty(dtype, std::move(shape));
  return Tensor::Wrap(dtype, std::move(shape), region->bytes().data(), region);
}

Tensor Memory::Copy(const Tensor& tensor) {
  Tensor copy = Allocate(tensor.dtype(), tensor.shape());
  base::CopyPiece(tensor.bytes(), copy.bytes().data(), tensor.bytes().size());
  return copy;
}

std::shared_ptr<Region> Memory::RegionOf(const Tensor& tensor) {
  const auto address = reinterpret_cast<uintptr_t>(tensor.bytes().data());
  if (tensor.size() == 0 || address % ElementBytes(tensor.dtype()) != 0) return nullptr;
  return regions_->Find(tensor.bytes());
}

std::optional<size_t> Memory::RecallOutputSpace(size_t hash) {
  const std::lock_guard lock(mutex_);
  const auto found = output_spaces_.find(hash);
  if (found == output_spaces_.end()) return std::nullopt;
  return found->second;
}

void Memory::RememberOutputSpace(size_t hash, size_t size) {
  const std::lock_guard lock(mutex_);
  if (output_spaces_.size() == kMaxRemembered) output_spaces_.clear();
  output_spaces_[hash] = size;
}

void Memory::Trim(Clock::time_point time) {
  buffers_->Trim(time);
  regions_->Trim(time);
}

}  // namespace fanfold::internal
