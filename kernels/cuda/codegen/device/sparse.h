// The skeletons of gather and scatter. A scatter sorts its updates by row and position, so that one
// thread can add all those of an element, in order and without atomics.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_SPARSE_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_SPARSE_H_

#include "kernels/cuda/codegen/device/pack.h"

namespace fanfold::kernels::cuda {

// Copies `pieces` pieces of kBytes each from `table` to `out`. `row` is the axis of the pieces in
// one row.
template <typename P>
__forceinline__ void Gather(const P& p) {
  using Index = typename P::Index;
  using Piece = Pack<uint8_t, P::kBytes>;
  for (Index item = FirstItem(); item < p.pieces; item += GridThreads()) {
    Index position = item;
    const Index column = p.row.PopCoordinate(position);
    const uint8_t* from = p.table + (p.indices[position] * p.row.size + column) * P::kBytes;
    Piece piece;
    if (Piece::Aligned(from)) {
      piece.LoadWhole(from);
    } else {
      piece.Load(from, 1, P::kBytes);
    }
    Piece::Store(piece.Unpack(), p.out + uint64_t{item} * P::kBytes, 1, P::kBytes);
  }
}

struct alignas(16) Update {
  int64_t row, position;
};

// Returns how many entries of a sorted list come before `update`.
template <typename Index>
Index CountBefore(const Update* list, Index size, Update update) {
  Index low = 0;
  while (low < size) {
    const Index middle = low + (size - low) / 2;
    const Update other = list[middle];
    if (other.row < update.row || (other.row == update.row && other.position < update.position)) {
      low = middle + 1;
    } else {
      size = middle;
    }
  }
  return low;
}

// Turns `count` indices into `sorted` runs of kBlockThreads.
template <typename P>
__forceinline__ void SortRuns(const P& p) {
  using Index = typename P::Index;
  __shared__ int64_t rows[kBlockThreads];
  const uint32_t mine = threadIdx.x;
  for (Index first = FirstItem() - mine; first < p.count; first += GridThreads()) {
    const uint32_t size = p.count - first < kBlockThreads ? p.count - first : kBlockThreads;
    if (mine < size) rows[mine] = p.indices[first + mine];
    __syncthreads();
    if (mine < size) {
      const int64_t row = rows[mine];
      uint32_t rank = 0;
      for (uint32_t i = 0; i < size; ++i) rank += rows[i] < row + (i < mine ? 1 : 0);
      p.sorted[first + rank] = {row, static_cast<int64_t>(first + mine)};
    }
    __syncthreads();
  }
}

// Merges pairs of `sorted` runs of `length`, a power of two, into `merged`.
template <typename P>
__forceinline__ void MergeRuns(const P& p) {
  using Index = typename P::Index;
  for (Index i = FirstItem(); i < p.count; i += GridThreads()) {
    const Index other = (i & ~(p.length - 1)) ^ p.length;
    Index place = i & ~p.length;
    if (other < p.count) {
      const Index size = p.count - other < p.length ? p.count - other : p.length;
      place += CountBefore(p.sorted + other, size, p.sorted[i]);
    }
    p.merged[place] = p.sorted[i];
  }
}

// Adds the `elements` of the `count` updates to their rows of `out`. The first update of a row in
// `sorted` adds all those of that row.
template <typename P>
__forceinline__ void AddUpdates(const P& p) {
  using Index = typename P::Index;
  using W = Wide<typename P::Result>;
  for (Index element = FirstItem(); element < p.elements; element += GridThreads()) {
    Index i = element;
    const Index column = p.width.PopCoordinate(i);
    const int64_t row = p.sorted[i].row;
    if (i > 0 && p.sorted[i - 1].row == row) continue;
    auto& result = p.out[row * p.width.size + column];
    W sum = Convert<W>(result);
    for (; i < p.count && p.sorted[i].row == row; ++i) {
      const auto update = p.updates[p.sorted[i].position * p.width.size + column];
      sum = EvaluateBinary<Primitive::kAdd>(sum, Convert<W>(update));
    }
    result = Convert<typename P::Result>(sum);
  }
}

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_SPARSE_H_
