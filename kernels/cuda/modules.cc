#include "kernels/cuda/modules.h"

#include <cstdlib>
#include <thread>

#include "kernels/cuda/codegen/lower.h"

namespace fanfold::kernels::cuda {
namespace {

// Returns the directory for cached cubins, or an empty path if the user has no cache directory.
std::filesystem::path CubinDirectory() {
  for (const auto& [variable, below] :
       {std::pair("XDG_CACHE_HOME", "fanfold/cuda"), std::pair("HOME", ".cache/fanfold/cuda")}) {
    const char* base = std::getenv(variable);
    if (base != nullptr && *base == '/') return std::filesystem::path(base) / below;
  }
  return {};
}

}  // namespace

absl::StatusOr<CUfunction> Module::Function() {
  absl::MutexLock lock(&mutex_);
  if (function_ != nullptr) return function_;
  if (module_.get() == nullptr) {
    CUmodule loaded = nullptr;
    FANFOLD_TRY_CUDA(cuModuleLoadData, &loaded, cubin_.c_str());
    *module_.out() = loaded;
  }
  CUfunction found = nullptr;
  FANFOLD_TRY_CUDA(cuModuleGetFunction, &found, module_.get(), kEntryPoint);
  return function_ = found;
}

Modules::Modules(const std::shared_ptr<Context>& context, int compile_threads)
    : context_(context),
      compile_threads_(compile_threads),
      cubins_({context->architecture(), CubinDirectory()}) {}

absl::StatusOr<std::vector<std::shared_ptr<Module>>> Modules::Get(
    std::span<const std::string* const> sources, CompileMeter& meter) {
  absl::flat_hash_map<std::string_view, absl::StatusOr<std::shared_ptr<Module>>> found;
  std::vector<const std::string*> missing;
  for (const std::string* source : sources) {
    const auto [entry, added] = found.try_emplace(*source, Find(*source));
    if (added && *entry->second == nullptr) missing.push_back(source);
  }

  // Each thread takes the next source, and any failure leaves none to take.
  std::atomic<size_t> taken = 0;
  const auto compile_next = [&] {
    const size_t i = taken++;
    if (i >= missing.size()) return false;
    if (!(found.at(*missing[i]) = Load(*missing[i])).ok()) taken = missing.size();
    return true;
  };
  {
    std::vector<std::jthread> helpers;
    while (helpers.size() + 1 < std::min<size_t>(compile_threads_, missing.size())) {
      helpers.emplace_back([&] {
        while (compile_next()) continue;
      });
    }
    while (meter.Poll().ok() && compile_next()) continue;
    taken = missing.size();
  }
  FANFOLD_RETURN_IF_ERROR(meter.status());
  for (const std::string* source : missing) FANFOLD_RETURN_IF_ERROR(found.at(*source).status());

  std::vector<std::shared_ptr<Module>> modules;
  modules.reserve(sources.size());
  for (const std::string* source : sources) modules.push_back(*found.at(*source));
  return modules;
}

std::shared_ptr<Module> Modules::Find(const std::string& source) {
  absl::MutexLock lock(&mutex_);
  const auto found = by_source_.find(source);
  return found != by_source_.end() ? found->second : nullptr;
}

absl::StatusOr<std::shared_ptr<Module>> Modules::Load(const std::string& source) {
  FANFOLD_ASSIGN_OR_RETURN(std::string cubin, cubins_.Get(source));
  auto module = std::make_shared<Module>(context_, std::move(cubin));
  // Load the module here, so that no stream waits for it. If that fails, the first run tries again
  // and reports why.
  if (context_->Enter().ok()) module->Function().IgnoreError();

  absl::MutexLock lock(&mutex_);
  if (++added_ % kSweepInterval == 0)
    absl::erase_if(by_source_, [](const auto& entry) { return entry.second.use_count() == 1; });
  return by_source_.try_emplace(source, std::move(module)).first->second;
}

}  // namespace fanfold::kernels::cuda
