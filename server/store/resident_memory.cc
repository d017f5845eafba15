#include "server/store/resident_memory.h"

#include <cstring>
#include <vector>

#include "base/status.h"
#include "kernels/core/program.h"

namespace fanfold::server {
namespace {

// The piece's buffer is outside the budget, so that a full server can still write its checkpoint.
template <typename Step>
absl::Status ForEachPiece(const kernels::Tensor& tensor, Step step) {
  const int64_t bytes = tensor.byte_count();
  std::vector<std::byte> piece(std::min<int64_t>(bytes, 8 << 20));
  for (int64_t done = 0; done < bytes; done += std::ssize(piece)) {
    piece.resize(std::min(std::ssize(piece), bytes - done));
    FANFOLD_RETURN_IF_ERROR(step(tensor.data.get() + done, piece));
  }
  return absl::OkStatus();
}

}  // namespace

bool ResidentMemory::BelongsOnDevice(const kernels::Tensor& tensor) const {
  return device_ != nullptr && tensor.size() > 0 && !kernels::CanFold(tensor);
}

absl::StatusOr<kernels::Buffer> ResidentMemory::Allocate(const kernels::Tensor& tensor) const {
  return BelongsOnDevice(tensor) ? device_->Allocate(tensor.byte_count())
                                 : pool_.Allocate(tensor.byte_count());
}

absl::Status ResidentMemory::Copy(const kernels::Buffer& from, const kernels::Buffer& to,
                                  int64_t bytes) const {
  const auto size = static_cast<size_t>(bytes);
  if (kernels::OnDevice(to)) return device_->Upload({from.get(), size}, to.get());
  if (kernels::OnDevice(from)) return device_->Download(from.get(), {to.get(), size});
  std::memcpy(to.get(), from.get(), size);
  return absl::OkStatus();
}

absl::Status ResidentMemory::Read(const kernels::Tensor& tensor, Visitor read) const {
  if (!kernels::OnDevice(tensor.data)) return read(tensor.bytes());
  return ForEachPiece(tensor, [&](const std::byte* device, std::span<std::byte> piece) {
    FANFOLD_RETURN_IF_ERROR(device_->Download(device, piece));
    return read(piece);
  });
}

absl::Status ResidentMemory::Fill(const kernels::Tensor& tensor, Visitor fill) const {
  if (!kernels::OnDevice(tensor.data)) return fill(tensor.bytes());
  return ForEachPiece(tensor, [&](std::byte* device, std::span<std::byte> piece) {
    FANFOLD_RETURN_IF_ERROR(fill(piece));
    return device_->Upload(piece, device);
  });
}

}  // namespace fanfold::server
