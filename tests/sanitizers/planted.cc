// Makes the mistake that its argument names, to show that the sanitizer's settings do not hide it.

#include <cstring>
#include <limits>
#include <string_view>
#include <thread>

#include "absl/synchronization/notification.h"
#include "kernels/core/buffer_pool.h"
#include "kernels/cpu/cpu_device.h"

namespace fanfold::kernels {
namespace {

// A kernel thread and this one each hold a mutex, but not the same one.
void Race(BufferPool& pool) {
  const std::unique_ptr<Device> device = MakeCpuDevice(1);
  const Buffer buffer = *pool.Allocate(1 << 10);
  std::atomic<bool> written = false;
  const auto write = [&](absl::Mutex& mutex) {
    absl::MutexLock lock(&mutex);
    std::memset(buffer.get(), 1, 1 << 10);
  };
  absl::Mutex ours, theirs;
  absl::Notification done;
  device->Submit({*device->Prepare({}), {}, [&] {
                    write(theirs);
                    written.store(true, std::memory_order_relaxed);
                    done.Notify();
                  }});
  while (!written.load(std::memory_order_relaxed)) std::this_thread::yield();
  write(ours);
  done.WaitForNotification();
}

void Plant(std::string_view mistake) {
  BufferPool pool(1 << 20);
  if (mistake == "race") Race(pool);
  if (mistake == "overrun") pool.Allocate(10)->get()[10] = {};
  if (mistake == "stale") {
    std::byte* const returned = pool.Allocate(100'000)->get();
    *returned = {};
  }
  if (mistake == "overflow")
    pool.CheckRoom(std::numeric_limits<int64_t>::max() + pool.limit_bytes()).IgnoreError();
}

}  // namespace
}  // namespace fanfold::kernels

int main(int argc, char** argv) { fanfold::kernels::Plant(argv[argc - 1]); }
