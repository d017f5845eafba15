#include "tests/fuzz/rig.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "absl/memory/memory.h"
#include "absl/strings/str_replace.h"
#include "base/fd.h"
#include "tests/fuzz/mutate.h"

namespace fanfold::fuzz {
namespace {

// Costs are scaled up by this, so that small programs reach every tier of the scheduler.
constexpr double kCostScale = 200;
constexpr double kMostScaledCost = kCostScale * (1 << 21);

}  // namespace

absl::StatusOr<std::shared_ptr<const kernels::Executable>> SteppedDevice::Prepare(
    kernels::Plan plan, const kernels::CompilePoll& poll) const {
  auto executable = cpu_->Prepare(std::move(plan), poll);
  if (executable.ok())
    std::const_pointer_cast<kernels::Executable>(*executable)->cost *= kCostScale;
  return executable;
}

void SteppedDevice::RunInline(kernels::Batch batch) {
  if (batch.executable->cost <= kMostScaledCost) return cpu_->RunInline(std::move(batch));
  for (kernels::Launch* launch : batch.launches)
    launch->status = absl::ResourceExhaustedError("too slow to fuzz");
  batch.done();
}

bool SteppedDevice::RunBatches() {
  std::vector<kernels::Batch> batches = std::exchange(held_, {});
  for (kernels::Batch& batch : batches) RunInline(std::move(batch));
  return !batches.empty();
}

Rig::CheckedPool::~CheckedPool() {
  Require(used_bytes() == 0, "all memory comes back", used_bytes(), " bytes did not");
}

// Every Rig shares these, which are slow to make.
server::Metrics& Rig::metrics() {
  static server::Metrics metrics;
  return metrics;
}

Rig::Rig()
    : runtime_(
          {pool_, device_, store_, resident_memory_, regions_, /*checkpointer=*/nullptr, metrics()},
          {.limits = {.max_batch_size = 3, .max_queue_size = 8},
           .shares_memory = true,
           .plan_cache_bytes = 16 << 10,
           .background_threads = 0}),
      jobs_({pool_, store_, resident_memory_, /*checkpointer=*/nullptr, metrics()},
            absl::WrapUnique(job_executor_), absl::WrapUnique(job_timer_)),
      services_{jobs_, pool_, regions_, metrics()} {
  const base::Fd region(memfd_create("region", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  Require(ftruncate(region.get(), kRegionBytes) == 0 &&
              fcntl(region.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0,
          "the system makes a memfd");
  token_ = regions_.Attach(region.get()).value();
}

Rig::~Rig() {
  Require(runtime_.scheduler().depth() == 0 && runtime_.scheduler().idle(),
          "every place in the queue comes back");
  Require(jobs_.Report().empty(), "a job ends with its last worker");
}

grpc::ByteBuffer Rig::Frame(std::string bytes) const {
  absl::StrReplaceAll({{{kRegionToken.data(), kRegionToken.size()}, token_}}, &bytes);
  std::vector<grpc::Slice> slices;
  for (size_t at = 0, size = bytes.size() % 7; at < bytes.size() || slices.empty();
       size = 2 * size + 1) {
    slices.emplace_back(bytes.data() + at, std::min(size, bytes.size() - at));
    at += slices.back().size();
  }
  return {slices.data(), slices.size()};
}

// A job's work may wait for the store, so the requests that hold its names must end first.
bool Rig::RunAll() {
  bool any = false;
  while (RunBackgroundWork() || RunBatches() || job_executor_->RunOne()) any = true;
  return any;
}

bool Rig::RunBackgroundWork() {
  bool any = false;
  while (runtime_.RunOne()) any = true;
  return any;
}

std::string BytesOf(const grpc::ByteBuffer& frame) {
  grpc::Slice whole;
  Require(frame.DumpToSingleSlice(&whole).ok(), "a frame can be read");
  return {whole.begin(), whole.end()};
}

}  // namespace fanfold::fuzz
