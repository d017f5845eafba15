// The skeleton of a fused kernel that reduces, and the ways in which threads combine their sums.
//
// The axes that stay are flattened into `kept`, and the reduced ones into `swept`. A block is laid
// out as [groups, depth, width], where `depth` threads share one kept pack and interleave along
// `swept`:
//
//   rows            [K, S] -> [K]        width 1; depth from a warp to the block
//   short rows      [K, 4] -> [K]        width 1; depth 1, or a part of a warp
//   columns         [S, K] -> [K]        width 32; depth up to 8
//   narrow columns  [S, 3] -> [3]        width 3; depth 85
//   middle axes     [A, S, B] -> [A, B]  as columns, narrow or not, with groups along A
//
// A long sweep is cut into chunks, whose sums another launch adds. A transposing copy uses the same
// tiles with no sums, so that both its reads and its writes fill whole sectors.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_REDUCE_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_REDUCE_H_

#include "kernels/cuda/codegen/device/pack.h"

namespace fanfold::kernels::cuda {

// A thread's position among the `depth` threads that share its sums.
struct ThreadPosition {
  uint32_t width, depth;
  uint32_t depth_index;  // Below `depth`, unless the thread is in no group.
};

// One buffer for all of a kernel's sums, whatever their types.
template <int kCells>
__forceinline__ uint64_t* SharedCells() {
  __shared__ uint64_t cells[kCells];
  return cells;
}

// kCombine is kAdd, kMaximum or kMinimum, and W is double, int64_t or float. Every thread of a
// block must call CombineRow or CombineColumn, which leave the result in the thread whose
// depth_index is 0.
template <Primitive kCombine, typename W, int kLanes>
class Accumulator {
 public:
  __forceinline__ Accumulator() {
    constexpr uint64_t kInfinity = 0x7FFUL << 52, kMinus = 1UL << 63;
    constexpr uint64_t kBits = kCombine == Primitive::kAdd
                                   ? 0
                                   : kInfinity | (kCombine == Primitive::kMaximum ? kMinus : 0);
#pragma unroll
    for (W& sum : sums_) sum = Convert<W>(__builtin_bit_cast(double, kBits));
  }

  // If kLanes is 1, all lanes of a pack are added to the one sum.
  template <typename T>
  __forceinline__ void Add(int lane, T value) {
    W& sum = sums_[lane % kLanes];
    sum = EvaluateBinary<kCombine>(sum, Convert<W>(value));
  }

  // Combines the sums of each aligned run of `threads` threads, a power of two. The whole warp must
  // call this, but not the whole block.
  __forceinline__ void CombineInWarp(uint32_t threads) {
    for (uint32_t distance = threads / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (int j = 0; j < kLanes; ++j) Add(j, __shfl_xor_sync(~0U, sums_[j], distance));
    }
  }

  // Requires a width of 1, and a depth that is a power of two.
  __forceinline__ void CombineRow(const ThreadPosition& position) {
    CombineInWarp(position.depth < kWarpThreads ? position.depth : kWarpThreads);
    if (position.depth <= kWarpThreads) return;
    constexpr int kWarps = kBlockThreads / kWarpThreads;
    uint64_t* const cells = SharedCells<kWarps * kLanes>() + threadIdx.x / kWarpThreads;
    if (threadIdx.x % kWarpThreads == 0) StoreShared(cells, kWarps);
    __syncthreads();
    if (position.depth_index == 0) {
      for (uint32_t warp = 1; warp < position.depth / kWarpThreads; ++warp)
        AddShared(cells + warp, kWarps);
    }
    __syncthreads();
  }

  // As CombineRow for one lane, but returns the result in every thread.
  __forceinline__ W ShareRow(const ThreadPosition& position) {
    CombineInWarp(position.depth < kWarpThreads ? position.depth : kWarpThreads);
    if (position.depth <= kWarpThreads) return sums_[0];
    uint64_t* const cells = SharedCells<kBlockThreads / kWarpThreads>();
    if (threadIdx.x % kWarpThreads == 0) StoreShared(cells + threadIdx.x / kWarpThreads, 0);
    __syncthreads();
    Accumulator total;
    const uint32_t first = (threadIdx.x - position.depth_index) / kWarpThreads;
    for (uint32_t warp = 0; warp < position.depth / kWarpThreads; ++warp)
      total.AddShared(cells + first + warp, 0);
    __syncthreads();
    return total.sums_[0];
  }

  __forceinline__ void CombineColumn(const ThreadPosition& position) {
    if (position.depth == 1) return;
    uint64_t* const cells = SharedCells<kBlockThreads * kLanes>() + threadIdx.x;
    for (uint32_t live = position.depth; live > 1;) {
      const uint32_t half = (live + 1) / 2;
      if (position.depth_index >= half && position.depth_index < live)
        StoreShared(cells, kBlockThreads);
      __syncthreads();
      if (position.depth_index + half < live)
        AddShared(cells + half * position.width, kBlockThreads);
      live = half;
    }
    __syncthreads();
  }

  __forceinline__ void Divide(double count) {
#pragma unroll
    for (W& sum : sums_) sum /= count;
  }

  template <typename T, typename Index>
  __forceinline__ void Store(T* at, Index gap, int count) const {
    typename Pack<T, kLanes>::Lanes rounded;
#pragma unroll
    for (int j = 0; j < kLanes; ++j) rounded.lane[j] = Convert<T>(sums_[j]);
    Pack<T, kLanes>::Store(rounded, at, gap, count);
  }

 private:
  using Bits = std::conditional_t<sizeof(W) == 8, uint64_t, uint32_t>;

  __forceinline__ void StoreShared(uint64_t* cells, int gap) const {
#pragma unroll
    for (int j = 0; j < kLanes; ++j) cells[j * gap] = __builtin_bit_cast(Bits, sums_[j]);
  }

  __forceinline__ void AddShared(const uint64_t* cells, int gap) {
#pragma unroll
    for (int j = 0; j < kLanes; ++j)
      Add(j, __builtin_bit_cast(W, static_cast<Bits>(cells[j * gap])));
  }

  W sums_[kLanes];
};

// Fetch and Compute are as for Map, with kUnroll packs in flight. p.Combine(position, sums)
// combines every sum across threads, and p.Write(kept, chunk, sums) stores them. A task is one of
// the `tiles` over one chunk.
template <typename P>
__forceinline__ void Reduce(const P& p) {
  using Index = typename P::Index;
  Index group = threadIdx.x;
  const Index column = p.width.PopCoordinate(group);
  const Index depth_index = p.depth.PopCoordinate(group);
  const bool in_group = group < p.groups;
  const ThreadPosition position{static_cast<uint32_t>(p.width.size),
                                static_cast<uint32_t>(p.depth.size),
                                in_group ? static_cast<uint32_t>(depth_index) : kBlockThreads};

  for (Index task = blockIdx.x; task < p.tasks; task += gridDim.x) {
    Index chunk = task;
    const Index kept = (p.tiles.PopCoordinate(chunk) * p.groups + group) * position.width + column;
    const bool busy = in_group && kept < p.kept_packs;
    const Index start = chunk * p.chunk_packs;
    const Index end = p.swept_packs - start < p.chunk_packs ? p.swept_packs : start + p.chunk_packs;

    typename P::Sums sums;
#pragma unroll 1
    for (Index swept = start + depth_index; busy && swept < end;
         swept += P::kUnroll * position.depth) {
      typename P::Point points[P::kUnroll];
#pragma unroll
      for (int u = 0; u < P::kUnroll; ++u) {
        if (swept + u * position.depth < end) p.Fetch(kept, swept + u * position.depth, points[u]);
      }
      KeepLoadsBeforeStores();
#pragma unroll
      for (int u = 0; u < P::kUnroll; ++u) {
        if (swept + u * position.depth < end) p.Compute(points[u], sums);
      }
    }
    p.Combine(position, sums);
    if (busy && depth_index == 0) p.Write(kept, chunk, sums);
  }
}

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_REDUCE_H_
