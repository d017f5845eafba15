// The interface of a device, which prepares plans and runs them.

#ifndef FANFOLD_KERNELS_CORE_DEVICE_H_
#define FANFOLD_KERNELS_CORE_DEVICE_H_

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/core/device_memory.h"
#include "kernels/core/plan.h"

namespace fanfold::kernels {

// A compile calls this on its own thread, about every millisecond of work or more often, with an
// upper estimate of the heap that the compile holds. A status that is not OK ends the compile with
// that status, and the poll is not called again. An empty poll is never called.
using CompilePoll = std::function<absl::Status(int64_t bytes)>;

// A plan made ready for one device. Immutable, so any number of runs may share it.
struct Executable {
  // Two slots, of which `to` only receives a copy of `from`.
  struct Copy {
    int from, to;
    double cost = 0;  // What a run saves by skipping the copy.
  };

  virtual ~Executable() = default;

  Plan plan;
  int64_t scratch_bytes = 0;

  // An upper estimate of the executable's host memory, including its plan.
  int64_t bytes = 0;

  // Whether runs use the device's own memory. The host's workspace then holds only arguments.
  bool in_device_memory = false;

  // Copies that a run skips, writing nothing, if its launch gives both slots the same memory.
  std::vector<Copy> optional_copies;

  // A rough count of element operations, for scheduling.
  double cost = 0;
};

// One run of an executable: its memory, and how it ended.
struct Launch {
  // The address of an access's first point.
  template <typename T = std::byte>
  T* At(const Access& access) const {
    return reinterpret_cast<T*>(slots[access.slot] + access.offset * ElementBytes(access.dtype));
  }

  absl::InlinedVector<std::byte*, 6> slots;
  std::byte* scratch = nullptr;

  // Used if the executable is in_device_memory. By slot: the address of an input or result that is
  // already on the device, or null. Such a result is also copied to its entry in `slots`, unless
  // that is null.
  std::vector<std::byte*> device_slots;

  // If set, the run polls this flag, and ends as CANCELLED once it is true. Polling stops at
  // Plan::first_update_kernel, so a cancelled run has changed no resident tensor.
  const std::atomic<bool>* stop = nullptr;

  absl::Status status;
};

// Runs that share an executable. Each gives the bits that it would give alone.
struct Batch {
  std::shared_ptr<const Executable> executable;
  std::vector<Launch*> launches;

  // Called once, on any thread, when all the launches have ended. It must not block.
  std::function<void()> done;
};

// Thread-safe. A device must outlive the batches that it was given.
class Device {
 public:
  struct Description {
    std::string name;
    std::string instruction_set;
    int threads = 0;

    // The 16-bit floats that the device multiplies as they are. Products of others are widened.
    std::vector<DType> matmul_halves;

    // The versions of the driver and libraries that results depend on, if there are any.
    std::string software;
  };

  virtual ~Device() = default;

  virtual Description Describe() const = 0;

  // Fails only with a status from `poll`. The bytes that `poll` is given include the plan's.
  virtual absl::StatusOr<std::shared_ptr<const Executable>> Prepare(
      Plan plan, const CompilePoll& poll = {}) const = 0;

  // Returns at once. Batches in progress share the device evenly, whatever their sizes.
  virtual void Submit(Batch batch) = 0;

  // Like Submit, but the calling thread also runs tasks while the device has no other work. If
  // the batch costs less than waking a thread, it is finished and `done` is called before this
  // returns.
  virtual void RunInline(Batch batch) = 0;

  // Null if kernels work on host memory.
  virtual DeviceMemory* memory() { return nullptr; }

  // Once this is not OK, the device and its memory are lost until the process ends.
  virtual absl::Status Health() const { return absl::OkStatus(); }
};

// The cost up to which RunInline wakes no other thread. It is some tens of microseconds.
inline constexpr double kInlineCost = 1 << 18;

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_DEVICE_H_
