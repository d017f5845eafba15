// The CUDA module's entry point, and the pools of streams that run its batches.

#include "kernels/cuda/cuda_device.h"

#include <deque>
#include <thread>

#include "kernels/cuda/batch_runner.h"
#include "kernels/cuda/codegen/nvrtc.h"

namespace fanfold::kernels::cuda {
namespace {

// Streams, each with a thread, that take batches from one queue. The destructor finishes the queued
// batches.
class StreamPool {
 public:
  ~StreamPool() {
    absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }

  void Add(std::unique_ptr<BatchRunner> runner) {
    threads_.emplace_back([this, runner = std::move(runner)] {
      while (std::optional<Batch> batch = Take()) {
        runner->Run(static_cast<const CudaExecutable&>(*batch->executable),
                    std::move(batch->launches));
        batch->done();
      }
    });
  }

  void Post(Batch batch) {
    absl::MutexLock lock(&mutex_);
    batches_.push_back(std::move(batch));
  }

 private:
  bool HasWorkOrStopping() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !batches_.empty();
  }

  std::optional<Batch> Take() {
    absl::MutexLock lock(&mutex_, absl::Condition(this, &StreamPool::HasWorkOrStopping));
    if (batches_.empty()) return std::nullopt;
    std::optional<Batch> batch = std::move(batches_.front());
    batches_.pop_front();
    return batch;
  }

  absl::Mutex mutex_;
  std::deque<Batch> batches_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(const std::shared_ptr<Context>& context, int compile_threads)
      : context_(context),
        memory_(std::make_shared<CardMemory>(context)),
        modules_(context, compile_threads) {}

  ~CudaDevice() override { context_->OnLost(nullptr); }

  absl::Status Open(const CudaOptions& options) {
    FANFOLD_ASSIGN_OR_RETURN(const std::string nvrtc, DescribeNvrtc(context_->architecture()));
    FANFOLD_ASSIGN_OR_RETURN(const std::string blas, BlasVersion());
    software_ = base::Cat("a driver for ", context_->driver(), ", ", nvrtc, ", ", blas);
    for (int i = 0; i < 3 * kOverlap; ++i) {
      const bool high_priority = i < kOverlap;
      auto runner = std::make_unique<BatchRunner>(context_, *memory_, options.pack);
      FANFOLD_RETURN_IF_ERROR(runner->Open(high_priority));
      (high_priority ? short_ : long_).Add(std::move(runner));
    }
    // The memory opens after the streams, so that its default limit allows for what they take.
    FANFOLD_RETURN_IF_ERROR(memory_->Open(options.memory_limit));
    context_->OnLost(options.on_lost);
    return Health();
  }

  Description Describe() const override {
    std::vector<DType> halves = {DType::kFloat16};
    if (context_->architecture() >= 80) halves.push_back(DType::kBFloat16);
    return {"cuda", base::Cat(context_->name(), ", sm_", context_->architecture()), kOverlap,
            std::move(halves), software_};
  }

  absl::StatusOr<std::shared_ptr<const Executable>> Prepare(
      Plan plan, const CompilePoll& poll) const override {
    return MakeExecutable(std::move(plan), modules_, poll);
  }

  void Submit(Batch batch) override {
    StreamPool& pool = batch.executable->cost <= kShortCost ? short_ : long_;
    pool.Post(std::move(batch));
  }

  void RunInline(Batch batch) override { Submit(std::move(batch)); }

  DeviceMemory* memory() override { return memory_.get(); }
  absl::Status Health() const override { return context_->Health(); }

 private:
  // The batches of one size class that can overlap: one uploading, one computing and one
  // downloading.
  static constexpr int kOverlap = 3;

  // A batch up to this cost, about a millisecond, is short. Short batches have streams of their
  // own, so long ones never hold them up.
  static constexpr double kShortCost = 32 * kInlineCost;

  const std::shared_ptr<Context> context_;
  const std::shared_ptr<CardMemory> memory_;
  mutable Modules modules_;
  std::string software_;
  StreamPool short_, long_;
};

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(const CudaOptions& options) {
  FANFOLD_ASSIGN_OR_RETURN(const std::shared_ptr<Context> context, Context::Open());
  auto device = std::make_unique<CudaDevice>(context, options.compile_threads);
  FANFOLD_RETURN_IF_ERROR(device->Open(options));
  return device;
}

}  // namespace
}  // namespace fanfold::kernels::cuda

extern "C" __attribute__((visibility("default")))
const fanfold::kernels::CudaModule fanfold_cuda_module = {FANFOLD_VERSION,
                                                          fanfold::kernels::cuda::OpenCudaDevice};
