// A CUDA device over the fake driver, whose controls the test holds.

#ifndef FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FAKE_DRIVER_H_
#define FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FAKE_DRIVER_H_

#include <dlfcn.h>

#include "tests/kernels/cuda_device/fake/controls.h"
#include "tests/kernels/cuda_device/fixture.h"

namespace fanfold::kernels::test {

class FakeDriver : public Cuda {
 protected:
  void SetUp() override {
    void* symbol = dlsym(dlopen("libcuda.so.1", RTLD_NOW), kFakeControlsSymbol);
    ASSERT_NE(symbol, nullptr) << "ctest runs this with the fake in LD_LIBRARY_PATH";
    fake_ = *static_cast<FakeControls**>(symbol);
    Open({.on_lost = [this] { ++losses_; }});
  }

  void TearDown() override {
    Close();
    if (fake_ == nullptr) return;
    Set(&FakeControls::timing, Timing::kMixed);
    Set(&FakeControls::sticky, false);
    for (auto text : {&FakeControls::faulting, &FakeControls::wrong, &FakeControls::spilling})
      Set(text, "");
    const FakeControls usual;
    for (auto number :
         {&FakeControls::architecture, &FakeControls::nvrtc_version, &FakeControls::oldest_target})
      Set(number, usual.*number);
  }

  void Close() {
    device_.reset();
    jobs_.clear();
  }

  template <typename T>
  T Get(T FakeControls::*field) {
    absl::MutexLock lock(&fake_->mutex);
    return fake_->*field;
  }

  // Returns what it was.
  template <typename T>
  T Set(T FakeControls::*field, std::type_identity_t<T> value) {
    absl::MutexLock lock(&fake_->mutex);
    return std::exchange(fake_->*field, std::move(value));
  }

  static Request Step() {
    Request r;
    const Name w = r.Resident(Full(kF32, {64, 64}, 1));
    const Name y = r.Op("matmul", {r.Given(Full(kF32, {1, 64}, 2)), w});
    r.OpWithResults(0, "assign", {w, r.Op("add", {w, y})});
    return r.Output({y});
  }

  FakeControls* fake_ = nullptr;
  std::atomic<int> losses_ = 0;
};

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FAKE_DRIVER_H_
