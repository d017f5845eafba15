// A pack is the elements that one thread handles at once. The shape alone decides which they are.
// Alignment decides only whether they move in one access or in several.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_PACK_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_PACK_H_

#include "kernels/cuda/codegen/device/common.h"

namespace fanfold::kernels::cuda {

// How many lanes are in use in each pack along an axis.
template <typename Index>
struct LaneCounts {
  int At(Index pack) const { return pack < edge ? before_edge : (pack < packs ? after_edge : 0); }

  alignas(8) Index edge;
  alignas(8) Index packs;
  alignas(8) int before_edge;
  alignas(8) int after_edge;
};

// A lane past `count` repeats the first, so it can compute like any other and raise no new fault.
template <typename Index>
__forceinline__ Index LaneOffset(int lane, int count, Index gap) {
  return lane < count ? lane * gap : 0;
}

// An input and a result of different types may share memory, although the compiler assumes that
// they do not.
__forceinline__ void KeepLoadsBeforeStores() { asm volatile("" ::: "memory"); }

template <typename T, int kLanes>
class Pack {
 public:
  struct Lanes {
    T lane[kLanes];
  };

  static bool Aligned(const T* at) { return reinterpret_cast<uint64_t>(at) % alignof(Words) == 0; }

  // Requires Aligned.
  __forceinline__ void LoadWhole(const T* at) { words_ = *reinterpret_cast<const Words*>(at); }

  template <typename Index>
  __forceinline__ void Load(const T* at, Index gap, int count) {
    Lanes lanes;
#pragma unroll
    for (int j = 0; j < kLanes; ++j) lanes.lane[j] = at[LaneOffset(j, count, gap)];
    words_ = __builtin_bit_cast(Words, lanes);
  }

  __forceinline__ Lanes Unpack() const { return __builtin_bit_cast(Lanes, words_); }

  template <typename Index>
  static __forceinline__ void Store(const Lanes& lanes, T* at, Index gap, int count) {
    if (kLanes > 1 && gap == 1 && count == kLanes && Aligned(at)) {
      *reinterpret_cast<Words*>(at) = __builtin_bit_cast(Words, lanes);
      return;
    }
#pragma unroll
    for (int j = 0; j < kLanes; ++j) {
      if (j < count) at[j * gap] = lanes.lane[j];
    }
  }

 private:
  static constexpr int kBytes = sizeof(T) * kLanes;

  // Narrow elements stay packed until they are used, so that one load need not wait for another.
  using Word = std::conditional_t<sizeof(T) < 4 && kBytes >= 4, uint32_t, T>;
  struct alignas(kBytes < 16 ? kBytes : 16) Words {
    Word word[kBytes / sizeof(Word)];
  };

  Words words_;
};

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_PACK_H_
