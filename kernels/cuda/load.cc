#include <dlfcn.h>

#include "base/status.h"
#include "kernels/cuda/cuda_device.h"

namespace fanfold::kernels {

absl::StatusOr<std::unique_ptr<Device>> LoadCudaDevice(const CudaOptions& options) {
  // The library is never closed, since buffers and executables run its code when they are
  // destroyed. Binding is lazy, so that the module can say which driver it needs.
  void* library = dlopen("libfanfold_cuda.so", RTLD_LAZY | RTLD_LOCAL);
  const auto* module = static_cast<const CudaModule*>(
      library != nullptr ? dlsym(library, kCudaModuleSymbol) : nullptr);
  if (module == nullptr)
    return absl::UnavailableError(
        base::Cat("cannot load the CUDA module: ", dlerror(),
                  "; it needs NVIDIA's driver (libcuda), a build that found the CUDA toolkit, and "
                  "that toolkit's cuBLAS and NVRTC on the library path"));
  if (std::string_view(module->version) != FANFOLD_VERSION) {
    return absl::FailedPreconditionError(base::Cat("libfanfold_cuda.so is from Fanfold ",
                                                   module->version, ", not " FANFOLD_VERSION));
  }
  return module->open(options);
}

}  // namespace fanfold::kernels
