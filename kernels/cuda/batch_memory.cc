#include "kernels/cuda/batch_memory.h"

namespace fanfold::kernels::cuda {

std::vector<BatchMemory::Range> BatchMemory::ListRanges() {
  using Role = CudaExecutable::Role;
  std::vector<Range> ranges;
  const auto add_slots = [&](Role role) {
    for (int run = 0; run < launches_.size(); ++run) {
      const Launch& launch = *launches_[run];
      for (size_t i = 0; i < launch.slots.size(); ++i) {
        if (executable_.roles[i] != role || launch.device_slots[i] != nullptr) continue;
        ranges.push_back({&slots_[run][i], executable_.slots[i].bytes(), launch.slots[i],
                          role == Role::kInput, role == Role::kResult, run});
      }
    }
  };
  add_slots(Role::kInput);
  if (!executable_.lowered.faults.empty()) {
    const std::span<std::byte> words = std::as_writable_bytes(std::span(faults_));
    ranges.push_back({&faults_address_, std::ssize(words), words.data(), true, true});
  }
  add_slots(Role::kResult);
  ranges.push_back({&workspace_, executable_.workspace_bytes});
  ranges.push_back({&scratch_, executable_.lowered.scratch_bytes});
  std::erase_if(ranges, [](const Range& range) { return range.bytes == 0; });
  return ranges;
}

absl::Status BatchMemory::Place(std::span<const Range> ranges, CardMemory& memory,
                                CUstream stream) {
  int64_t bytes = 0;
  for (const Range& range : ranges) {
    *range.address = RoundUp(bytes, CardMemory::kAlignment);
    bytes = AddBytes(static_cast<int64_t>(*range.address), range.bytes);
  }
  FANFOLD_ASSIGN_OR_RETURN(Buffer allocation, memory.AllocateOn(stream, bytes));
  const Range* before = nullptr;
  for (const Range& range : ranges) {
    *range.address += AddressOf(allocation.get());
    if (range.upload)
      uploads_.push_back(
          {range.host, *range.address, range.bytes, before && before->upload, range.run});
    if (range.download)
      downloads_.push_back(
          {range.host, *range.address, range.bytes, before && before->download, range.run});
    before = &range;
  }
  allocations_.push_back(std::move(allocation));
  return absl::OkStatus();
}

absl::Status BatchMemory::Allocate(CardMemory& memory, CUstream stream) {
  slots_.assign(launches_.size(), std::vector<uint64_t>(executable_.slots.size()));
  faults_.assign(launches_.size(), FaultRecord());
  const std::vector<Range> ranges = ListRanges();
  const size_t together = pack_ ? ranges.size() : 1;
  for (size_t i = 0; i < ranges.size(); i += together)
    FANFOLD_RETURN_IF_ERROR(Place(std::span(ranges).subspan(i, together), memory, stream));

  for (int run = 0; run < launches_.size(); ++run) {
    const Launch& launch = *launches_[run];
    for (size_t i = 0; i < executable_.slots.size(); ++i) {
      const CudaExecutable::Role role = executable_.roles[i];
      if (role == CudaExecutable::Role::kWorkspace) {
        slots_[run][i] = workspace_ + executable_.slots[i].position;
      } else if (launch.device_slots[i] != nullptr) {
        slots_[run][i] = AddressOf(launch.device_slots[i]);
        if (launch.slots[i] != nullptr)
          downloads_.push_back(
              {launch.slots[i], slots_[run][i], executable_.slots[i].bytes(), false, run});
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace fanfold::kernels::cuda
