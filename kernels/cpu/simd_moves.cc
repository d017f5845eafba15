// The loops that carry elements between tensors and tiles.

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>

#include "kernels/core/scalar.h"
#include "kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_moves.cc"
#include <hwy/foreach_target.h>  // Before highway.h.
#include <hwy/highway.h>

#include "kernels/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

template <typename T>
void Gather(const std::byte* source, const Runs& runs, int64_t count, std::byte* tile) {
  const auto* HWY_RESTRICT in = reinterpret_cast<const T*>(source);
  auto* HWY_RESTRICT out = reinterpret_cast<T*>(tile);
  const int64_t* start = runs.starts.data();
  const int64_t stride = runs.stride;
  const int64_t length = runs.length == 0 ? count : runs.length;
  const T* const end = out + count;
  if (length == 1) {
    for (int64_t i = 0; i < count; ++i) out[i] = in[start[i]];
  } else if (stride == 0) {
    // Each run overshoots into the next, which is written after it.
    const hn::CappedTag<T, 8> d;
    for (; out < end; out += length) {
      const auto repeated = hn::Set(d, in[*start++]);
      for (int64_t i = 0; i < length; i += hn::Lanes(d)) hn::StoreU(repeated, d, out + i);
    }
  } else if (stride == 1) {
    for (; out < end; out += length) std::memcpy(out, in + *start++, length * sizeof(T));
  } else {
    for (; out < end; out += length, ++start) {
      for (int64_t i = 0; i < length; ++i) out[i] = in[*start + i * stride];
    }
  }
}

GatherFunction ChooseGather(int64_t element_bytes) {
  if (element_bytes == 1) return Gather<uint8_t>;
  if (element_bytes == 2) return Gather<uint16_t>;
  return element_bytes == 4 ? Gather<uint32_t> : Gather<uint64_t>;
}

// Only whole cache lines are streamed: a partial one would be read from memory after all.
void Stream(const std::byte* source, int64_t bytes, std::byte* destination, Prefetch prefetch) {
  const hn::CappedTag<uint32_t, kLine / 4> d;
  int64_t at = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(destination) % kLine);
  if (at > 0) std::memcpy(destination, source, at);
  for (; at + kLine <= bytes; at += kLine) {
    prefetch.Next();
    for (size_t i = 0; i < kLine / 4; i += hn::Lanes(d)) {
      hn::Stream(hn::LoadU(d, reinterpret_cast<const uint32_t*>(source + at) + i), d,
                 reinterpret_cast<uint32_t*>(destination + at) + i);
    }
  }
  if (at < bytes) std::memcpy(destination + at, source + at, bytes - at);
}

StreamFunction ChooseStream() { return Stream; }

template <typename T>
void Round(const std::byte* sums, int64_t count, double divisor, std::byte* result) {
  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  const auto* in = reinterpret_cast<const Wide*>(sums);
  auto* out = reinterpret_cast<T*>(result);
  if (std::is_integral_v<T> || divisor == 1) return ConvertAll(in, count, out);
  for (int64_t i = 0; i < count; ++i) out[i] = Convert<T>(in[i] / divisor);
}

RoundFunction ChooseRound(DType dtype) {
  return VisitDType(dtype, []<typename T>(T) -> RoundFunction { return Round<T>; });
}

const char* TargetName() { return hwy::TargetName(HWY_TARGET); }

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fanfold::kernels::cpu {

HWY_EXPORT(ChooseGather);
HWY_EXPORT(ChooseStream);
HWY_EXPORT(ChooseRound);
HWY_EXPORT(TargetName);

GatherFunction ChooseGather(int64_t element_bytes) {
  return HWY_DYNAMIC_DISPATCH(ChooseGather)(element_bytes);
}
StreamFunction ChooseStream() { return HWY_DYNAMIC_DISPATCH(ChooseStream)(); }
void FinishStreaming() { hwy::FlushStream(); }
RoundFunction ChooseRound(DType dtype) { return HWY_DYNAMIC_DISPATCH(ChooseRound)(dtype); }
std::string InstructionSet() { return HWY_DYNAMIC_DISPATCH(TargetName)(); }

}  // namespace fanfold::kernels::cpu
#endif
