// The driver's functions that the CUDA device calls. A "cubin" is a kernel's source.

#include <sys/mman.h>

#include <cstdio>
#include <cstring>

#include "kernels/cuda/codegen/lower.h"
#include "tests/kernels/cuda/host_kernel.h"
#include "tests/kernels/cuda_device/fake/card.h"

using fanfold::kernels::test::Demand;
using fanfold::kernels::test::FakeCard;
using fanfold::kernels::test::HostKernel;
using fanfold::kernels::test::Matches;

struct CUevent_st {
  bool timed;
  CUstream stream = nullptr;
  int64_t steps = 0;  // The stream's, when it passes the event.
};
struct CUmod_st {
  const HostKernel* kernel;
  std::string source;
};
struct CUctx_st {};
struct CUmemPoolHandle_st {};

namespace {

FakeCard& Card() { return FakeCard::Get(); }

template <typename T, typename Value>
CUresult Answer(const char* name, T* out, Value value) {
  return Card().Call(name, [&] {
    *out = value;
    return CUDA_SUCCESS;
  });
}

template <typename T>
CUresult Create(const char* name, T** out, T made) {
  return Card().CallInContext(name, [&] {
    *out = new T(std::move(made));
    ++Card().live_handles;
  });
}

template <typename T>
CUresult Destroy(const char* name, T* handle) {
  return Card().CallInContext(name, [&] {
    delete handle;
    --Card().live_handles;
  });
}

CUresult AllocateOrRefuse(const char* name, CUdeviceptr* out, size_t bytes, CUstream stream) {
  const CUresult result =
      Card().CallInContext(name, [&] { *out = Card().Allocate(bytes, stream); });
  return result == CUDA_SUCCESS && *out == 0 ? CUDA_ERROR_OUT_OF_MEMORY : result;
}

void DemandPinned(const void* host, size_t bytes) {
  const auto* start = static_cast<const std::byte*>(host);
  const auto found = Card().pinned.lower_bound(start);
  Demand(found != Card().pinned.end() && start + bytes <= found->first + found->second,
         "only a copy with pinned memory is asynchronous");
}

}  // namespace

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal address"
          : error == CUDA_ERROR_NO_DEVICE     ? "no card is visible"
                                              : "a simulated failure";
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return Card().Call("cuInit", [&] {
    return visible != nullptr && *visible == '\0' ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
  });
}

CUresult cuDriverGetVersion(int* version) {
  return Answer("cuDriverGetVersion", version, CUDA_VERSION);
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return Answer("cuDeviceGet", device, ordinal);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  return Card().Call("cuDeviceGetName", [&] {
    std::snprintf(name, length, "simulated card");
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  return Card().Call("cuDeviceGetAttribute", [&] {
    *value = attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED ? 1 : 0;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
      *value = Card().architecture / 10;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
      *value = Card().architecture % 10;
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice /*device*/, unsigned /*flags*/) {
  return Card().Call("cuDevicePrimaryCtxSetFlags", [] { return CUDA_SUCCESS; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice /*device*/) {
  static CUctx_st primary;
  return Card().Call("cuDevicePrimaryCtxRetain", [&] {
    *context = &primary;
    ++Card().live_handles;
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice /*device*/) {
  return Card().Call("cuDevicePrimaryCtxRelease", [] {
    --Card().live_handles;
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return Answer("cuCtxSetCurrent", &FakeCard::in_context, context != nullptr);
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return Card().CallInContext("cuCtxGetStreamPriorityRange",
                              [&] { std::tie(*least, *greatest) = std::pair(0, -5); });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int /*priority*/) {
  Demand(flags == CU_STREAM_NON_BLOCKING, "a stream must not wait for the default one");
  return Card().CallInContext("cuStreamCreateWithPriority", [&] {
    *stream = Card().streams.emplace_back(new CUstream_st);
    ++Card().live_handles;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return Card().CallInContext("cuStreamDestroy", [&] {
    Card().Drain(stream);
    std::erase(Card().streams, stream);
    delete stream;
    --Card().live_handles;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return Card().CallInContext("cuStreamSynchronize", [&] { Card().Drain(stream); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return Create("cuEventCreate", event, {(flags & CU_EVENT_DISABLE_TIMING) == 0});
}
CUresult cuEventDestroy(CUevent event) { return Destroy("cuEventDestroy", event); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return Card().CallInContext("cuEventRecord", [&] {
    Card().Queue(stream, [] {});
    *event = {event->timed, stream, stream->done + std::ssize(stream->waiting)};
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return Card().CallInContext("cuEventSynchronize", [&] {
    if (event->stream != nullptr) Card().RunUntil(event->stream, event->steps);
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return Card().CallInContext("cuEventElapsedTime", [&] {
    Demand(start->timed && end->timed && end->stream != nullptr && start->stream == end->stream &&
               start->steps < end->steps && end->steps <= end->stream->done,
           "a time lies between two timed events that have passed, in order");
    *milliseconds = static_cast<float>(end->steps - start->steps) / 1000;
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return Card().CallInContext("cuMemGetInfo", [&] {
    *total = Card().capacity_bytes;
    *free = *total - Card().allocated_bytes();
  });
}

CUresult cuMemHostAlloc(void** host, size_t bytes, unsigned /*flags*/) {
  return Card().CallInContext("cuMemHostAlloc", [&] {
    *host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    Card().pinned[static_cast<std::byte*>(*host)] = bytes;
    ++Card().live_handles;
  });
}

CUresult cuMemFreeHost(void* host) {
  return Card().CallInContext("cuMemFreeHost", [&] {
    munmap(host, Card().pinned.extract(static_cast<std::byte*>(host)).mapped());
    --Card().live_handles;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return AllocateOrRefuse("cuMemAlloc", address, bytes, nullptr);
}
CUresult cuMemFree(CUdeviceptr address) {
  return Card().CallInContext("cuMemFree", [&] { Card().Free(address); });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  Demand(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
             properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
         "a pool holds plain device memory");
  return Create("cuMemPoolCreate", pool, {});
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) { return Destroy("cuMemPoolDestroy", pool); }

CUresult cuMemPoolSetAttribute(CUmemoryPool /*pool*/, CUmemPool_attribute /*attribute*/,
                               void* /*value*/) {
  return Card().CallInContext("cuMemPoolSetAttribute", [] {});
}

CUresult cuMemPoolGetAttribute(CUmemoryPool /*pool*/, CUmemPool_attribute /*attribute*/,
                               void* value) {
  return Answer("cuMemPoolGetAttribute", static_cast<cuuint64_t*>(value), 0);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool /*pool*/,
                                 CUstream stream) {
  return AllocateOrRefuse("cuMemAllocFromPoolAsync", address, bytes, stream);
}

// At once whatever the timing, which is the worst case for any other stream that still uses it.
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return Card().CallInContext("cuMemFreeAsync", [&] {
    Card().Drain(stream);
    Card().Free(address);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr device, const void* host, size_t bytes, CUstream stream) {
  return Card().CallInContext("cuMemcpyHtoDAsync", [&] {
    const auto released = [&] { return bytes < Card().held_from_bytes; };
    ++Card().held;
    Card().mutex.Await(absl::Condition(&released));
    --Card().held;
    DemandPinned(host, bytes);
    Card().uploaded_bytes += bytes;
    Card().Queue(stream, [=] { std::memcpy(Card().Reach(device, bytes), host, bytes); });
  });
}

CUresult cuMemcpyDtoHAsync(void* host, CUdeviceptr device, size_t bytes, CUstream stream) {
  return Card().CallInContext("cuMemcpyDtoHAsync", [&] {
    DemandPinned(host, bytes);
    Card().downloaded_bytes += bytes;
    Card().Queue(stream, [=] { std::memcpy(host, Card().Reach(device, bytes), bytes); });
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Card().CallInContext("cuMemcpyDtoDAsync", [&] {
    Card().Queue(stream,
                 [=] { std::memcpy(Card().Reach(to, bytes), Card().Reach(from, bytes), bytes); });
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const absl::StatusOr<const HostKernel*> kernel =
      HostKernel::Load(static_cast<const char*>(image));
  Demand(kernel.ok(), kernel.status().ToString());
  return Create("cuModuleLoadData", module, {*kernel, static_cast<const char*>(image)});
}

CUresult cuModuleUnload(CUmodule module) { return Destroy("cuModuleUnload", module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  Demand(std::string_view(name) == fanfold::kernels::cuda::kEntryPoint,
         "a module has one function");
  return Answer("cuModuleGetFunction", function, reinterpret_cast<CUfunction>(module));
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** /*extra*/) {
  Demand(blocks >= 1 && blocks <= INT32_MAX && threads == fanfold::kernels::cuda::kBlockThreads &&
             grid_y * grid_z * block_y * block_z == 1 && shared_bytes == 0,
         "a launch has one dimension, and blocks of the fixed size");
  const HostKernel* kernel = reinterpret_cast<CUmodule>(function)->kernel;
  std::vector<uint64_t> parameter((kernel->parameter_bytes() + 7) / 8);
  std::memcpy(parameter.data(), parameters[0], kernel->parameter_bytes());
  return Card().CallInContext("cuLaunchKernel", [&] {
    const std::string& source = reinterpret_cast<CUmodule>(function)->source;
    if (Matches(source, Card().faulting)) return Card().Queue(stream, [] { Card().sticky = true; });
    if (Matches(source, Card().wrong)) return;
    Card().Queue(stream, [=] {
      const absl::Status status = kernel->Run(blocks, parameter.data());
      Demand(status.ok(), status.ToString());
    });
  });
}
