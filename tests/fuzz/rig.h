// A small server with no sockets, in which work waits until the input says that it runs. So an
// input chooses the order of events, and does the same each time.

#ifndef FANFOLD_TESTS_FUZZ_RIG_H_
#define FANFOLD_TESTS_FUZZ_RIG_H_

#include <grpcpp/support/byte_buffer.h>

#include "kernels/cpu/cpu_device.h"
#include "server/rpc/worker_stream.h"
#include "server/runtime/runtime.h"
#include "tests/server/support/manual_threads.h"

namespace fanfold::fuzz {

// Holds submitted batches back, and fails those that would take long.
class SteppedDevice final : public kernels::Device {
 public:
  Description Describe() const override { return cpu_->Describe(); }
  absl::StatusOr<std::shared_ptr<const kernels::Executable>> Prepare(
      kernels::Plan plan, const kernels::CompilePoll& poll) const override;
  void Submit(kernels::Batch batch) override { held_.push_back(std::move(batch)); }
  void RunInline(kernels::Batch batch) override;

  // Runs the held batches, and returns whether there were any.
  bool RunBatches();

 private:
  const std::unique_ptr<Device> cpu_ = kernels::MakeInlineCpuDevice();
  std::vector<kernels::Batch> held_;
};

// Its callers must be gone before it is destroyed. It then checks that all memory was freed.
class Rig {
 public:
  static constexpr int64_t kRegionBytes = 3 << 20;

  Rig();
  ~Rig();

  server::Runtime& runtime() { return runtime_; }
  static server::Metrics& metrics();
  server::ManualTimer& job_timer() { return *job_timer_; }
  server::RoundsServices& services() { return services_; }

  // The bytes as gRPC could deliver them, in several slices, with kRegionToken replaced.
  grpc::ByteBuffer Frame(std::string bytes) const;

  // These run what is waiting, and return whether anything was.
  bool RunAll();
  bool RunBackgroundWork();
  bool RunBatches() { return device_.RunBatches(); }
  void ReleaseRegion() { regions_.Release(token_); }

 private:
  struct CheckedPool : kernels::BufferPool {
    using BufferPool::BufferPool;
    ~CheckedPool();
  };

  CheckedPool pool_{12 << 20};
  server::Store store_{pool_};
  server::Regions regions_{pool_};
  SteppedDevice device_;
  const server::ResidentMemory resident_memory_{pool_, nullptr};
  server::Runtime runtime_;
  // `jobs_` owns these two.
  server::ManualExecutor* const job_executor_ = new server::ManualExecutor;
  server::ManualTimer* const job_timer_ = new server::ManualTimer;
  server::Jobs jobs_;
  server::RoundsServices services_;
  std::string token_;
};

std::string BytesOf(const grpc::ByteBuffer& frame);

}  // namespace fanfold::fuzz

#endif  // FANFOLD_TESTS_FUZZ_RIG_H_
