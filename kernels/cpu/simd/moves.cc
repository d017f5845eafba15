#include "kernels/cpu/simd/moves.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>

#include "kernels/common/arithmetic.h"
#include "kernels/core/scalar.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/moves.cc"
#include <hwy/foreach_target.h>  // Before highway.h.
#include <hwy/highway.h>

#include "kernels/cpu/simd/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

void Shuffle(const std::byte* source, int64_t available, const GatherLayout& layout, int64_t bytes,
             std::byte* tile) {
  const auto* in = reinterpret_cast<const uint8_t*>(source);
  auto* out = reinterpret_cast<uint8_t*>(tile);
  uint8_t padded[kMaxShuffledBytes];
  if (available < layout.span) in = static_cast<uint8_t*>(std::memcpy(padded, in, available));
  const GatherLayout::Shuffle* shuffle = layout.shuffles.data();
  for (const uint8_t* end = out + bytes; out < end; ++shuffle) {
    const uint8_t* window = in + shuffle->window;
    const int64_t taken = shuffle->bytes;
#if HWY_TARGET == HWY_SCALAR
    for (int64_t i = 0; i < taken; ++i) out[i] = window[shuffle->picks[i]];
#else
    const hn::Full128<uint8_t> d;
    hn::StoreU(hn::TableLookupBytes(hn::LoadU(d, window), hn::LoadU(d, shuffle->picks.data())), d,
               out);
#endif
    out += taken;
  }
}

// Copies runs of at least kBytes, in pieces of that size. A run's last piece overlaps the one
// before.
template <int64_t kBytes, typename T>
HWY_INLINE void CopyRuns(const T* in, const int64_t* start, int64_t length, T* out, const T* end) {
  constexpr int64_t kPiece = kBytes / sizeof(T);
  for (; out < end; out += length) {
    const T* run = in + *start++;
    std::memcpy(out, run, kBytes);
    for (int64_t i = kPiece; i + kPiece < length; i += kPiece)
      std::memcpy(out + i, run + i, kBytes);
    std::memcpy(out + length - kPiece, run + length - kPiece, kBytes);
  }
}

template <typename T>
void Gather(const std::byte* source, int64_t available, const GatherLayout& layout, int64_t count,
            std::byte* tile) {
  if (!layout.shuffles.empty()) return Shuffle(source, available, layout, count * sizeof(T), tile);
  const auto* HWY_RESTRICT in = reinterpret_cast<const T*>(source);
  auto* HWY_RESTRICT out = reinterpret_cast<T*>(tile);
  const int64_t* start = layout.starts.data();
  const int64_t stride = layout.stride;
  const int64_t length = layout.length == 0 ? count : layout.length;
  const T* const end = out + count;
  if (stride == 0 && (length > 1 || layout.length == 0)) {
    // Each run overshoots into the next, which is written after it.
    const Tag<T> d;
    const int64_t lanes = hn::Lanes(d);
    for (; out < end && length <= lanes; out += length)
      hn::StoreU(hn::Set(d, in[*start++]), d, out);
    for (; out < end; out += length) {
      const auto repeated = hn::Set(d, in[*start++]);
      for (int64_t i = 0; i < length; i += 2 * lanes) {
        hn::StoreU(repeated, d, out + i);
        hn::StoreU(repeated, d, out + i + lanes);
      }
    }
  } else if (length == 1) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) out[i] = in[start[i]];
  } else if (stride > 1) {
    for (; out < end; out += length, ++start) {
      for (int64_t i = 0; i < length; ++i) out[i] = in[*start + i * stride];
    }
  } else if (layout.length != 0 && length * sizeof(T) <= 4 * GatherLayout::Shuffle::kWindow) {
    CopyRuns<GatherLayout::Shuffle::kWindow>(in, start, length, out, end);
  } else {
    for (; out < end; out += length) std::memcpy(out, in + *start++, length * sizeof(T));
  }
}

GatherFunction ChooseGather(int64_t element_bytes) {
  if (element_bytes == 1) return Gather<uint8_t>;
  if (element_bytes == 2) return Gather<uint16_t>;
  return element_bytes == 4 ? Gather<uint32_t> : Gather<uint64_t>;
}

template <typename T>
void Scatter(const std::byte* tile, int64_t count, const GatherLayout& layout,
             std::byte* destination) {
  const auto* HWY_RESTRICT in = reinterpret_cast<const T*>(tile);
  auto* HWY_RESTRICT out = reinterpret_cast<T*>(destination);
  const int64_t* start = layout.starts.data();
  const int64_t stride = layout.stride, length = layout.length == 0 ? count : layout.length;
  const T* const end = in + count;
  if (length == 1) {
    for (; in < end; ++in) out[*start++] = *in;
  } else if (stride == 1) {
    for (; in < end; in += length) std::memcpy(out + *start++, in, length * sizeof(T));
  } else {
    for (; in < end; in += length, ++start) {
      for (int64_t i = 0; i < length; ++i) out[*start + i * stride] = in[i];
    }
  }
}

ScatterFunction ChooseScatter(int64_t element_bytes) {
  if (element_bytes == 1) return Scatter<uint8_t>;
  if (element_bytes == 2) return Scatter<uint16_t>;
  return element_bytes == 4 ? Scatter<uint32_t> : Scatter<uint64_t>;
}

template <typename T>
void AddRow(const std::byte* row, int64_t count, bool replace, std::byte* accumulators) {
  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  const auto* HWY_RESTRICT in = reinterpret_cast<const T*>(row);
  auto* HWY_RESTRICT sums = reinterpret_cast<Wide*>(accumulators);
  if (replace) return ConvertAll(in, count, sums);
  for (int64_t i = 0; i < count; ++i)
    sums[i] = static_cast<Wide>(AsUnsigned(sums[i]) + AsUnsigned(Convert<Wide>(in[i])));
}

AddRowFunction ChooseAddRow(DType dtype) {
  return VisitDType(dtype, []<typename T>(T) -> AddRowFunction { return AddRow<T>; });
}

void Stream(const std::byte* source, int64_t bytes, std::byte* destination, Prefetch prefetch) {
  StreamLines(source, bytes, destination, prefetch);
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

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fanfold::kernels::cpu {

HWY_EXPORT(ChooseGather);
HWY_EXPORT(ChooseStream);
HWY_EXPORT(ChooseRound);
HWY_EXPORT(ChooseScatter);
HWY_EXPORT(ChooseAddRow);

GatherFunction ChooseGather(int64_t element_bytes) {
  return HWY_DYNAMIC_DISPATCH(ChooseGather)(element_bytes);
}
StreamFunction ChooseStream() { return HWY_DYNAMIC_DISPATCH(ChooseStream)(); }
void FinishStreaming() { hwy::FlushStream(); }
RoundFunction ChooseRound(DType dtype) { return HWY_DYNAMIC_DISPATCH(ChooseRound)(dtype); }
ScatterFunction ChooseScatter(int64_t element_bytes) {
  return HWY_DYNAMIC_DISPATCH(ChooseScatter)(element_bytes);
}
AddRowFunction ChooseAddRow(DType dtype) { return HWY_DYNAMIC_DISPATCH(ChooseAddRow)(dtype); }

}  // namespace fanfold::kernels::cpu
#endif
