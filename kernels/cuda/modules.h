// Kernels that have been compiled and loaded, shared by all plans with the same source.

#ifndef FANFOLD_KERNELS_CUDA_MODULES_H_
#define FANFOLD_KERNELS_CUDA_MODULES_H_

#include "absl/container/flat_hash_map.h"
#include "kernels/cuda/codegen/cubin_cache.h"
#include "kernels/cuda/context.h"

namespace fanfold::kernels::cuda {

// One compiled kernel. Thread-safe.
class Module {
 public:
  Module(const std::shared_ptr<Context>& context, std::string cubin)
      : cubin_bytes_(std::ssize(cubin)), cubin_(std::move(cubin)), module_(context) {}

  int64_t cubin_bytes() const { return cubin_bytes_; }

  // Returns the kernel, and first loads it if that has not yet succeeded, as when the card was
  // full. The caller must have entered the context.
  absl::StatusOr<CUfunction> Function();

 private:
  const int64_t cubin_bytes_;
  absl::Mutex mutex_;
  std::string cubin_ ABSL_GUARDED_BY(mutex_);
  Owned<CUmodule, cuModuleUnload> module_ ABSL_GUARDED_BY(mutex_);
  CUfunction function_ ABSL_GUARDED_BY(mutex_) = nullptr;
};

// Thread-safe. Unloading a module may wait for the card. So it happens in Get, on a thread that
// compiles, and never where a plan is dropped.
class Modules {
 public:
  explicit Modules(const std::shared_ptr<Context>& context);

  // Blocks while the source compiles.
  absl::StatusOr<std::shared_ptr<Module>> Get(const std::string& source);

 private:
  // After this many new modules, those that no plan holds are unloaded.
  static constexpr size_t kSweepInterval = 1024;

  const std::shared_ptr<Context> context_;
  CubinCache cubins_;
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Module>> by_source_ ABSL_GUARDED_BY(mutex_);
  size_t added_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_MODULES_H_
