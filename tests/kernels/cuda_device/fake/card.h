// The simulated card behind the fake libraries. A misuse that a real card might let pass aborts.

#ifndef FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FAKE_CARD_H_
#define FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FAKE_CARD_H_

#include <cuda.h>

#include <deque>
#include <functional>
#include <random>
#include <string_view>
#include <vector>

#include "tests/kernels/cuda_device/fake/controls.h"

struct CUstream_st {
  std::deque<std::function<void()>> waiting;
  int64_t done = 0;  // How many steps it has taken, which also serves as its clock.
};

namespace fanfold::kernels::test {

void Demand(bool condition, std::string_view rule);

inline bool Matches(std::string_view source, std::string_view text) {
  return !text.empty() && source.find(text) != std::string_view::npos;
}

// Device memory is host memory that is unreadable except while a stream takes a step. It starts
// poisoned, and ends at most 15 watched bytes before a guard page.
class FakeCard : public FakeControls {
 public:
  static FakeCard& Get();

  // Runs a call's body under the lock, unless the call is to fail. Only the body may use the rest.
  CUresult Call(const char* name, const std::function<CUresult()>& body);
  CUresult CallInContext(const char* name, const std::function<void()>& body);
  static thread_local bool in_context;

  void Queue(CUstream stream, std::function<void()> step);
  void RunUntil(CUstream stream, int64_t steps);
  void Drain(CUstream stream) { RunUntil(stream, stream->done + std::ssize(stream->waiting)); }

  // 0 if the card is full. The memory exists once `stream` has come this far.
  CUdeviceptr Allocate(size_t bytes, CUstream stream);
  void Free(CUdeviceptr address);
  int64_t allocated_bytes() const { return allocated_bytes_; }

  // For a step: the range, which must lie in one allocation that exists.
  std::byte* Reach(CUdeviceptr address, size_t bytes) const;

  std::vector<CUstream> streams;
  std::map<const std::byte*, size_t, std::greater<>> pinned;

 private:
  struct Allocation {
    std::byte* pages;
    size_t page_bytes, bytes;
    bool exists = false;
  };

  FakeCard();
  void Protect(int protection) const;

  std::map<CUdeviceptr, Allocation, std::greater<>> allocations_;
  int64_t allocated_bytes_ = 0;
  std::minstd_rand random_;
};

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FAKE_CARD_H_
