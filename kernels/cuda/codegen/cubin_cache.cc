#include "kernels/cuda/codegen/cubin_cache.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

#include "base/status.h"
#include "kernels/cuda/codegen/nvrtc.h"

namespace fanfold::kernels::cuda {
namespace {

namespace fs = std::filesystem;

constexpr char kCubinExtension[] = ".fanfold-cubin";

// 64-bit FNV-1a, which is the same in every process.
std::string Digest(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001B3;
  return absl::StrCat(absl::Hex(hash, absl::kZeroPad16));
}

// A file holds its whole key, then a digest of its cubin, and then the cubin. The key makes a
// collision of file names harmless.
std::optional<std::string> ReadCubin(const fs::path& path, const std::string& key) {
  std::ostringstream stream;
  stream << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string content = std::move(stream).str();
  const size_t start = key.size() + Digest("").size();
  if (content.size() <= start) return std::nullopt;
  std::string cubin = content.substr(start);
  if (!content.starts_with(key + Digest(cubin))) return std::nullopt;
  return cubin;
}

// Writers need no lock, since a reader treats a half-written file as damaged.
void WriteCubin(const fs::path& path, const std::string& key, const std::string& cubin) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::ofstream(path, std::ios::binary) << key << Digest(cubin) << cubin;
}

void RemoveOldestCubins(const fs::path& directory, size_t max_files) {
  std::vector<std::pair<fs::file_time_type, fs::path>> files;
  std::error_code error;
  std::error_code ignored;
  for (fs::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().extension() == kCubinExtension)
      files.emplace_back(entry->last_write_time(ignored), entry->path());
  }
  std::ranges::sort(files);
  for (size_t i = 0; i + max_files < files.size(); ++i) fs::remove(files[i].second, ignored);
}

}  // namespace

absl::StatusOr<std::string> CubinCache::Get(const std::string& source) {
  std::packaged_task<absl::StatusOr<std::string>()> task([&] { return ReadOrCompile(source); });
  std::shared_future<absl::StatusOr<std::string>> cubin;
  bool first = false;
  {
    const absl::MutexLock lock(&mutex_);
    const auto [entry, added] = cubins_.try_emplace(source, task.get_future());
    cubin = entry->second;
    first = added;
    if (first) insertion_order_.push_back(source);
    if (insertion_order_.size() > options_.max_in_memory) {
      cubins_.erase(insertion_order_.front());
      insertion_order_.pop_front();
    }
  }
  if (first) task();
  if (first && !cubin.get().ok()) {
    // Failures are not cached, since the cause may be temporary, such as a lack of memory.
    const absl::MutexLock lock(&mutex_);
    cubins_.erase(source);
    std::erase(insertion_order_, source);
  }
  return cubin.get();
}

absl::StatusOr<std::string> CubinCache::ReadOrCompile(const std::string& source) {
  FANFOLD_ASSIGN_OR_RETURN(const std::string compiler, CompilerIdentity(options_.architecture));
  const std::string key = Digest(compiler) + source;
  const fs::path path = options_.directory / (Digest(key) + kCubinExtension);
  const bool on_disk = !options_.directory.empty();
  if (on_disk) {
    if (std::optional<std::string> cubin = ReadCubin(path, key)) return *std::move(cubin);
  }
  ++compilations_;
  FANFOLD_ASSIGN_OR_RETURN(Compilation compilation, CompileSource(source, options_.architecture));
  if (on_disk) {
    WriteCubin(path, key, compilation.cubin);
    RemoveOldestCubins(options_.directory, options_.max_on_disk);
  }
  return std::move(compilation.cubin);
}

}  // namespace fanfold::kernels::cuda
