#include "server/rounds/elastic/held_contribution.h"

#include <algorithm>

#include "base/status.h"

namespace fanfold::server {
namespace {

constexpr const char* kDefaultSpillDirectory = "/var/tmp";

// A job's contributions may take the memory of this many, within these bounds. Small jobs then
// never touch the disk. A large one pays two more copies for each further worker, and the operating
// system still keeps the files in whatever memory is free.
constexpr int64_t kContributionsInMemory = 4;
constexpr int64_t kLeastBudget = 64 << 20, kMostBudget = 512 << 20;

absl::Status Spill(HeldContribution& held, const std::string& directory) {
  const Contribution& contribution = held.contribution;
  int64_t end = 0;
  for (size_t i = 0; i < contribution.items.size(); ++i) {
    const kernels::Tensor& tensor = contribution.items[i].tensor;
    const bool tied = IsTied(contribution.ties, i);
    held.offsets.push_back(tied ? held.offsets[contribution.ties[i]] : end);
    if (!tied && tensor.data == nullptr) end += tensor.byte_count();
  }
  FANFOLD_ASSIGN_OR_RETURN(held.file, SpillFile::Create(directory, end));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<kernels::Buffer> HeldContribution::Read(size_t item, int64_t offset, int64_t length,
                                                       kernels::BufferPool& pool) const {
  if (const kernels::Buffer& data = contribution.items[item].tensor.data)
    return kernels::Buffer(data, data.get() + offset);
  FANFOLD_ASSIGN_OR_RETURN(kernels::Buffer bytes, pool.Allocate(length));
  FANFOLD_RETURN_IF_ERROR(file->Read(offsets[item] + offset, std::span(bytes.get(), length)));
  return bytes;
}

absl::Status HeldContribution::ReadIntoMemory(kernels::BufferPool& pool) {
  for (size_t i = 0; i < contribution.items.size(); ++i) {
    kernels::Tensor& tensor = contribution.items[i].tensor;
    const size_t first = IsTied(contribution.ties, i) ? contribution.ties[i] : i;
    FANFOLD_ASSIGN_OR_RETURN(tensor.data, Read(first, 0, tensor.byte_count(), pool));
  }
  return absl::OkStatus();
}

int64_t BytesToHold(const Contribution& contribution) {
  int64_t bytes = 0;
  for (size_t i = 0; i < contribution.items.size(); ++i) {
    const kernels::Tensor& tensor = contribution.items[i].tensor;
    if (tensor.data == nullptr && !IsTied(contribution.ties, i)) bytes += tensor.byte_count();
  }
  return bytes;
}

absl::StatusOr<HeldContribution> Hold(Contribution contribution, const HoldLimits& limits,
                                      const std::shared_ptr<ContributionMemory>& in_memory,
                                      JobContext& context) {
  const int64_t bytes = BytesToHold(contribution);
  const int64_t budget = std::max(
      limits.recycled, std::clamp(kContributionsInMemory * bytes, kLeastBudget, kMostBudget));
  const bool has_room = bytes == 0 || context.pool.CheckRoom(bytes + limits.headroom).ok();
  HeldContribution held{std::move(contribution)};
  if (!has_room || (bytes > 0 && *in_memory + bytes > budget)) {
    const bool named = !context.spill_directory.empty();
    const absl::Status spilled =
        Spill(held, named ? context.spill_directory : kDefaultSpillDirectory);
    context.metrics.CountSpill(spilled.ok(), bytes);
    if (spilled.ok()) return held;
    // A server that was given no spill directory may have no disk to write to, and need none.
    if (named) return spilled;
    const int64_t recycled = std::min(limits.recycled, *in_memory + bytes);
    if (!context.pool.CheckRoom(bytes + std::max<int64_t>(limits.headroom - recycled, 0)).ok()) {
      return base::OutOfMemory("--memory-limit has no room for its tensors, and ",
                               spilled.message(), "; --spill-dir names another");
    }
  }
  FANFOLD_RETURN_IF_ERROR(AllocateItems(held.contribution, context.pool));
  *in_memory += bytes;
  held.memory_share = {nullptr, [in_memory, bytes](void*) { *in_memory -= bytes; }};
  return held;
}

absl::Status AllocateItems(Contribution& contribution, kernels::BufferPool& pool) {
  std::vector<NamedTensor>& items = contribution.items;
  FANFOLD_RETURN_IF_ERROR(pool.CheckRoom(BytesToHold(contribution)));
  for (size_t i = 0; i < items.size(); ++i) {
    kernels::Tensor& tensor = items[i].tensor;
    if (IsTied(contribution.ties, i)) tensor.data = items[contribution.ties[i]].tensor.data;
    if (tensor.data != nullptr) continue;
    FANFOLD_ASSIGN_OR_RETURN(tensor.data, pool.AllocateInsteadOfIdle(tensor.byte_count()));
  }
  return absl::OkStatus();
}

}  // namespace fanfold::server
