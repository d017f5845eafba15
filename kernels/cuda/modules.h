// Kernels that have been compiled and loaded, shared by all plans with the same source.

#ifndef FANFOLD_KERNELS_CUDA_MODULES_H_
#define FANFOLD_KERNELS_CUDA_MODULES_H_

#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/common/compile_meter.h"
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
  Modules(const std::shared_ptr<Context>& context, int compile_threads);

  // Returns each source's module. Those that are new compile in parallel, and the calling thread
  // polls `meter` between the ones that it compiles itself.
  absl::StatusOr<std::vector<std::shared_ptr<Module>>> Get(
      std::span<const std::string* const> sources, CompileMeter& meter);

 private:
  std::shared_ptr<Module> Find(const std::string& source);
  absl::StatusOr<std::shared_ptr<Module>> Load(const std::string& source);

  // After this many new modules, those that no plan holds are unloaded.
  static constexpr size_t kSweepInterval = 1024;

  const std::shared_ptr<Context> context_;
  const int compile_threads_;
  CubinCache cubins_;
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Module>> by_source_ ABSL_GUARDED_BY(mutex_);
  size_t added_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_MODULES_H_
