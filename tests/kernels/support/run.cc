// TryRun, and the watched memory that it gives to kernels.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "absl/synchronization/notification.h"
#include "base/status.h"
#include "kernels/compiler/compile.h"
#include "kernels/core/invocation.h"
#include "tests/kernels/support/device.h"
#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

constexpr std::byte kPoison{0xCB};

// Poisoned bytes between poisoned margins.
class WatchedMemory {
 public:
  WatchedMemory(DType dtype, int64_t bytes, const RunOptions& options) : bytes_(bytes) {
    if (options.before_guard_page || options.share_inputs) {
      const int64_t page = getpagesize();
      size_ = RoundUp(kMargin + bytes, page);
      void* pages =
          mmap(nullptr, size_ + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      block_.reset(static_cast<std::byte*>(pages),
                   [mapped = size_ + page](std::byte* block) { munmap(block, mapped); });
      mprotect(block_.get() + size_, page, PROT_NONE);
      start_ = size_ - bytes;
    } else {
      const int64_t skew = options.misalignment * ElementBytes(dtype);
      size_ = 2 * kMargin + skew + bytes;
      block_.reset(new std::byte[size_], std::default_delete<std::byte[]>());
      start_ = kMargin - reinterpret_cast<uintptr_t>(block_.get()) % 64 + skew;
    }
    std::fill_n(block_.get(), size_, kPoison);
  }

  Buffer buffer() const { return {block_, block_.get() + start_}; }

  void MakeReadOnly() const { mprotect(block_.get(), size_, PROT_READ); }

  void CheckMargins() const {
    const auto poisoned = [&](int64_t from, int64_t to) {
      return std::count(block_.get() + from, block_.get() + to, kPoison) == to - from;
    };
    if (!poisoned(0, start_) || !poisoned(start_ + bytes_, size_))
      throw std::runtime_error("a kernel wrote outside a tensor");
  }

 private:
  static constexpr int64_t kMargin = 512;

  Buffer block_;
  int64_t bytes_, size_ = 0, start_ = 0;
};

// One launch, on copies of the request's inputs.
class WatchedRun {
 public:
  WatchedRun(const Request& request, std::shared_ptr<const Executable> executable,
             const RunOptions& options)
      : request_(request),
        options_(options),
        inputs_(request.inputs),
        lent_(inputs_.size()),
        invocation_(std::move(executable)) {}

  absl::Status Bind(BufferPool& pool, bool zero_inputs) {
    const Plan& plan = invocation_.plan();
    FANFOLD_RETURN_IF_ERROR(pool.CheckRoom(InputAndResultBytes(plan)));
    for (Input& input : inputs_) {
      const Tensor given = input.tensor;
      input.tensor.data = Watch(given.dtype, given.byte_count());
      std::ranges::copy(given.bytes(), input.tensor.data.get());
      if (zero_inputs) std::ranges::fill(input.tensor.bytes(), std::byte{0});
      if (options_.share_inputs) memories_.back().MakeReadOnly();
    }
    if (options_.share_inputs) invocation_.ShareInputs();
    for (int i = 0; i < plan.slots.size() && !options_.share_inputs; ++i) {
      if (plan.slots[i].kind == Slot::Kind::kResult) invocation_.Place(i, MemoryFor(plan.slots[i]));
    }
    FANFOLD_RETURN_IF_ERROR(invocation_.Bind(request_.program, inputs_, pool));
    if (!invocation_.executable()->in_device_memory) PoisonWorkspace();
    return absl::OkStatus();
  }

  Launch& launch() { return invocation_.launch(); }

  absl::StatusOr<Outcome> Finish() {
    for (const WatchedMemory& memory : memories_) memory.CheckMargins();
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Tensor& before = request_.inputs[i].tensor;
      if ((!lent_[i] || !launch().status.ok()) &&
          std::memcmp(inputs_[i].tensor.data.get(), before.data.get(), before.byte_count()) != 0) {
        throw std::runtime_error("a kernel changed the input " + inputs_[i].name);
      }
    }
    FANFOLD_RETURN_IF_ERROR(launch().status);
    Outcome outcome;
    for (const Result& output : invocation_.plan().outputs) {
      outcome.outputs.emplace_back();
      if (output.slot != Result::kAbsent)
        outcome.outputs.back() = Decode(invocation_.tensor(output));
    }
    for (const Result& update : invocation_.plan().updates)
      outcome.updates[inputs_[update.updated_input].name] = Decode(invocation_.tensor(update));
    return outcome;
  }

 private:
  Buffer Watch(DType dtype, int64_t bytes) {
    return memories_.emplace_back(dtype, bytes, options_).buffer();
  }

  Buffer MemoryFor(const Slot& result) {
    for (int input : result.may_overwrite) {
      if (!options_.in_place || lent_[input]) continue;
      lent_[input] = true;
      return inputs_[input].tensor.data;
    }
    return Watch(result.dtype, result.bytes());
  }

  // All but the arguments, which Bind has written there.
  void PoisonWorkspace() {
    const Plan& plan = invocation_.plan();
    std::vector<std::vector<std::byte>> arguments;
    for (const Argument& argument : plan.arguments) {
      const std::byte* bytes = launch().slots[argument.slot];
      arguments.emplace_back(bytes, bytes + plan.slots[argument.slot].bytes());
    }
    std::fill_n(launch().scratch - plan.workspace_bytes,
                plan.workspace_bytes + invocation_.executable()->scratch_bytes, kPoison);
    for (size_t i = 0; i < arguments.size(); ++i)
      std::ranges::copy(arguments[i], launch().slots[plan.arguments[i].slot]);
  }

  const Request& request_;
  const RunOptions& options_;
  std::vector<Input> inputs_;
  std::vector<bool> lent_;
  std::vector<WatchedMemory> memories_;
  Invocation invocation_;
};

}  // namespace

absl::StatusOr<Outcome> TryRun(const Request& request, const RunOptions& options) {
  BufferPool pool(int64_t{4} << 30);
  absl::Notification done;
  const std::shared_ptr<Device> device =
      options.device ? options.device : MakeTestDevice(options.threads);
  FANFOLD_ASSIGN_OR_RETURN(
      auto executable, CompileFor(*device, request.program, request.inputs, {options.optimize}));
  Batch batch{std::move(executable), {}, [&] { done.Notify(); }};
  std::deque<WatchedRun> runs;
  for (int i = 1; i <= options.batch; ++i) {
    WatchedRun& run = runs.emplace_back(request, batch.executable, options);
    FANFOLD_RETURN_IF_ERROR(run.Bind(pool, i < options.batch));
    batch.launches.push_back(&run.launch());
  }
  options.batch == 1 ? device->RunInline(std::move(batch)) : device->Submit(std::move(batch));
  done.WaitForNotification();
  return runs.back().Finish();
}

}  // namespace fanfold::kernels::test
