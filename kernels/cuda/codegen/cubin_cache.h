// Compiled kernels, kept in memory and on disk.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_CUBIN_CACHE_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_CUBIN_CACHE_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <future>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace fanfold::kernels::cuda {

// Thread-safe, and processes may share a directory. The disk only saves time: a file that is
// damaged, or cannot be read or written, costs a compilation and is no error.
class CubinCache {
 public:
  struct Options {
    int architecture = 0;             // See CompileSource.
    std::filesystem::path directory;  // Created if missing. If empty, nothing is kept on disk.

    // Beyond these counts, the oldest cubins are dropped.
    size_t max_in_memory = 1024;
    size_t max_on_disk = 8192;
  };

  explicit CubinCache(Options options) : options_(std::move(options)) {}

  // Blocks while the source compiles. Concurrent callers with the same source share one
  // compilation.
  absl::StatusOr<std::string> Get(const std::string& source);

  // How often NVRTC has run.
  int64_t compilations() const { return compilations_; }

 private:
  absl::StatusOr<std::string> ReadOrCompile(const std::string& source);

  const Options options_;
  std::atomic<int64_t> compilations_ = 0;
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_future<absl::StatusOr<std::string>>> cubins_
      ABSL_GUARDED_BY(mutex_);
  std::deque<std::string> insertion_order_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_CUBIN_CACHE_H_
