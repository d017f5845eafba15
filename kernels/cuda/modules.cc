#include "kernels/cuda/modules.h"

#include <cstdlib>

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

Modules::Modules(const std::shared_ptr<Context>& context)
    : context_(context), cubins_({context->architecture(), CubinDirectory()}) {}

absl::StatusOr<std::shared_ptr<Module>> Modules::Get(const std::string& source) {
  {
    absl::MutexLock lock(&mutex_);
    if (const auto found = by_source_.find(source); found != by_source_.end()) return found->second;
  }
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
