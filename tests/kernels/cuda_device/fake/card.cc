#include "tests/kernels/cuda_device/fake/card.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <iostream>

#include "kernels/core/shape.h"

namespace fanfold::kernels::test {
namespace {
constexpr int kFakePoison = 0xCB;
}

extern "C" FakeControls* const fanfold_fake_controls = &FakeCard::Get();

void Demand(bool condition, std::string_view rule) {
  if (condition) return;
  std::cerr << "the fake CUDA driver was misused: " << rule << '\n';
  std::abort();
}

thread_local bool FakeCard::in_context = false;

FakeCard::FakeCard() {
  if (const char* text = std::getenv("FAKE_CUDA_FAULTING")) faulting = text;
  if (const char* text = std::getenv("FAKE_CUDA_WRONG")) wrong = text;
}

FakeCard& FakeCard::Get() {
  static auto* const card = new FakeCard;
  return *card;
}

CUresult FakeCard::Call(const char* name, const std::function<CUresult()>& body) {
  absl::MutexLock lock(&mutex);
  ++calls[name];
  if (calls_until_failure > 0 && --calls_until_failure == 0) {
    failed = name;
    return CUDA_ERROR_INVALID_VALUE;
  }
  const CUresult result = sticky ? CUDA_SUCCESS : body();
  while (timing == Timing::kMixed && !streams.empty() && random_() % 2 == 0) {
    CUstream stream = streams[random_() % streams.size()];
    RunUntil(stream, stream->done + std::min<int64_t>(2, std::ssize(stream->waiting)));
  }
  return sticky ? CUDA_ERROR_ILLEGAL_ADDRESS : result;
}

CUresult FakeCard::CallInContext(const char* name, const std::function<void()>& body) {
  Demand(in_context, std::string(name) + " needs a current context");
  return Call(name, [&] {
    body();
    return CUDA_SUCCESS;
  });
}

void FakeCard::Queue(CUstream stream, std::function<void()> step) {
  Demand(std::ranges::count(streams, stream) == 1,
         "work needs a stream of its own, not the default");
  stream->waiting.push_back(std::move(step));
  if (timing == Timing::kEarly) Drain(stream);
}

void FakeCard::RunUntil(CUstream stream, int64_t steps) {
  if (stream->done >= steps) return;
  Protect(PROT_READ | PROT_WRITE);
  for (; stream->done < steps; ++stream->done) {
    if (!sticky) stream->waiting.front()();
    stream->waiting.pop_front();
  }
  Protect(PROT_NONE);
}

void FakeCard::Protect(int protection) const {
  for (const auto& [address, allocation] : allocations_) {
    if (allocation.exists) mprotect(allocation.pages, allocation.page_bytes, protection);
  }
}

CUdeviceptr FakeCard::Allocate(size_t bytes, CUstream stream) {
  Demand(bytes > 0, "an allocation cannot be empty");
  if (bytes > capacity_bytes - allocated_bytes_) return 0;
  const size_t page_bytes = RoundUp(bytes, getpagesize());
  void* pages = mmap(nullptr, page_bytes + getpagesize(), PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return 0;
  const CUdeviceptr address =
      reinterpret_cast<CUdeviceptr>(pages) + page_bytes - RoundUp(bytes, 16);
  allocations_[address] = {static_cast<std::byte*>(pages), page_bytes, bytes};
  allocated_bytes_ += bytes;
  ++live_handles;
  if (stream == nullptr) return address;
  Queue(stream, [this, address] {
    const auto found = allocations_.find(address);
    Demand(found != allocations_.end(), "memory was freed before its stream had allocated it");
    Allocation& allocation = found->second;
    allocation.exists = true;
    mprotect(allocation.pages, allocation.page_bytes, PROT_READ | PROT_WRITE);
    std::memset(allocation.pages, kFakePoison, allocation.page_bytes);
  });
  return address;
}

void FakeCard::Free(CUdeviceptr address) {
  const auto node = allocations_.extract(address);
  Demand(!node.empty(), "only an allocation can be freed, and only once");
  const auto& [pages, page_bytes, bytes, exists] = node.mapped();
  if (exists) {
    mprotect(pages, page_bytes, PROT_READ);
    auto* start = reinterpret_cast<std::byte*>(address);
    const auto poisoned = [](std::byte byte) { return byte == std::byte{kFakePoison}; };
    Demand(std::all_of(pages, start, poisoned) &&
               std::all_of(start + bytes, pages + page_bytes, poisoned),
           "a kernel wrote outside an allocation");
  }
  munmap(pages, page_bytes + getpagesize());
  allocated_bytes_ -= bytes;
  --live_handles;
}

std::byte* FakeCard::Reach(CUdeviceptr address, size_t bytes) const {
  const auto found = allocations_.lower_bound(address);
  Demand(found != allocations_.end() && found->second.exists &&
             address + bytes <= found->first + found->second.bytes,
         "a stream used memory that is not allocated at that point");
  return reinterpret_cast<std::byte*>(address);
}

}  // namespace fanfold::kernels::test
