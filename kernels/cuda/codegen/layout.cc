#include "kernels/cuda/codegen/layout.h"

#include <algorithm>
#include <bit>
#include <optional>

namespace fanfold::kernels::cuda {
namespace {

// About twice the threads that the largest cards hold at once. The number is fixed, so that no
// result depends on the card.
constexpr int64_t kWantedThreads = 1 << 19;

// Bounds on the packs that one thread adds consecutively. They are few enough for a float64 sum to
// count as blocked pairwise, and enough to pay for combining the threads' sums.
constexpr int64_t kMaxRun = 64;
constexpr int64_t kMinSplitRun = 16;
constexpr int64_t kMinRun = 4;

// Limits on a thread's live data and on its unrolled code, which keep registers from spilling.
constexpr int64_t kMaxLiveBytes = 256;
constexpr int64_t kMaxUnrolledWeight = 384;

int64_t FloorToPowerOfTwo(int64_t n) { return std::bit_floor<uint64_t>(std::max<int64_t>(n, 1)); }

// Estimates the size of one point's code, in simple instructions.
int64_t CodeWeight(const FusedKernel& kernel) {
  int64_t weight = 0;
  for (const Instruction& instruction : kernel.code) {
    using enum Primitive;
    const Primitive op = instruction.op;
    const bool is_long = (op >= kSqrt && op <= kCos) || (op >= kDiv && op <= kPow) || op == kRandom;
    weight += is_long ? 12 : 1;
  }
  return weight;
}

// Returns the axis along which an input is contiguous, if the stores are contiguous along another.
std::optional<int> TransposedAxis(const FusedKernel& kernel) {
  for (const Access& input : kernel.inputs) {
    const auto unit = std::ranges::find(input.strides, 1);
    if (input.slot != Access::kNoSlot && input.strides.back() > 1 && unit != input.strides.end())
      return unit - input.strides.begin();
  }
  return std::nullopt;
}

// Returns enough lanes to fill 16 bytes of the widest tensor that varies along `axis`, or fewer if
// a thread has no room for them.
int CountLanes(const Pass& pass, int axis) {
  int64_t widest = 1;
  int64_t lane_bytes = 0;
  for (const Access& input : pass.kernel.inputs) {
    if (input.slot == Access::kNoSlot || input.strides[axis] == 0) continue;
    widest = std::max(widest, ElementBytes(input.dtype));
    lane_bytes += ElementBytes(input.dtype);
  }
  for (const FusedKernel::Output& output : pass.kernel.outputs) {
    if (output.access.strides[axis] == 0) continue;
    // Sums also pass through shared memory, where 8 lanes of them take 16 KiB.
    widest = std::max(widest, output.reduces() ? 2 : ElementBytes(output.access.dtype));
    lane_bytes += output.reduces() ? 8 : ElementBytes(output.access.dtype);
  }
  const int64_t room = std::min(kMaxLiveBytes / std::max<int64_t>(lane_bytes, 1),
                                kMaxUnrolledWeight / CodeWeight(pass.kernel));
  return static_cast<int>(FloorToPowerOfTwo(std::min(16 / widest, room)));
}

void ChoosePacks(const Pass& pass, const LowerOptions& options, Layout& layout) {
  const Shape& extents = pass.kernel.extents;
  const int64_t inner = extents.back();
  layout.pack_axis = static_cast<int>(extents.size()) - 1;
  if (ElementCount(extents) >= options.min_packed_elements) {
    layout.lanes = CountLanes(pass, layout.pack_axis);
    if (extents.size() > 1 && inner % layout.lanes != 0) {
      layout.adjacent = layout.lanes > 2 && inner % (layout.lanes / 2) == 0;
      if (!layout.adjacent && !pass.crossed && inner < kWarpThreads * layout.lanes)
        layout.pack_axis = static_cast<int>(std::ranges::max_element(extents) - extents.begin());
      layout.lanes =
          layout.adjacent ? layout.lanes / 2 : std::min(CountLanes(pass, layout.pack_axis), 8);
    }
  }
  layout.axis_packs = CeilDiv(extents[layout.pack_axis], layout.lanes);
  layout.packs = extents;
  layout.packs[layout.pack_axis] = RoundUp(layout.axis_packs, pass.crossed ? kWarpThreads : 1);
}

// Threads are spread first across the kept packs, then along the sweep, and only then into more
// chunks.
void ChooseTiles(bool transposes, Layout& layout) {
  const int inner = static_cast<int>(layout.packs.size()) - 1;
  const bool keeps_inner = !layout.kept_axes.empty() && layout.kept_axes.back() == inner;
  layout.width = keeps_inner ? std::min(layout.packs.back(), transposes ? 8 : kWarpThreads) : 1;

  const int64_t deepest = kBlockThreads / layout.width;
  const int64_t swept = layout.swept_packs;
  int64_t& depth = layout.depth;
  if (transposes) {
    depth = std::min(deepest, swept);
  } else {
    depth = FloorToPowerOfTwo(std::min(swept / kMinRun, kWarpThreads / layout.width));
    while (depth < deepest && swept >= 2 * depth * kMinRun &&
           (layout.kept_packs < kWantedThreads / depth || swept > depth * kMaxRun)) {
      depth *= 2;
    }
    if (2 * depth > deepest) depth = deepest;
  }
  layout.groups = deepest / depth;
  layout.tiles = CeilDiv(layout.kept_packs, layout.groups * layout.width);

  const int64_t run = CeilDiv(swept, depth);
  const int64_t worth_cutting = transposes ? run / kMinRun : (run - 1) / kMinSplitRun;
  const int64_t to_fill_card =
      std::min(kWantedThreads / kBlockThreads / layout.tiles, worth_cutting);
  layout.chunk_packs = depth * CeilDiv(run, std::max(CeilDiv(run, kMaxRun), to_fill_card));
  layout.chunks = CeilDiv(swept, layout.chunk_packs);
}

// Aims at 64 bytes in flight for each thread.
int ChooseUnroll(const FusedKernel& kernel, const Layout& layout) {
  int64_t bytes = 0;
  for (const Access& input : kernel.inputs) {
    const int lanes = layout.LaneGap(input.strides) == 0 ? 1 : layout.lanes;
    const bool packed = layout.LaneGap(input.strides) == 1;
    bytes += lanes * std::max<int64_t>(ElementBytes(input.dtype), packed ? 1 : 4);
  }
  const int64_t room = kMaxUnrolledWeight / (layout.lanes * CodeWeight(kernel));
  return static_cast<int>(FloorToPowerOfTwo(std::min(64 / std::max<int64_t>(bytes, 16), room)));
}

}  // namespace

int64_t Layout::LaneGap(const Shape& strides) const {
  return lanes == 1 ? 0 : strides[pack_axis] * (adjacent ? 1 : axis_packs);
}

Shape Layout::PackStrides(Shape strides) const {
  if (adjacent) strides[pack_axis] *= lanes;
  return strides;
}

bool Layout::KeepsLanes() const { return std::ranges::count(kept_axes, pack_axis) > 0; }

Layout ChooseLayout(const Pass& pass, const LowerOptions& options) {
  const FusedKernel& kernel = pass.kernel;
  const bool sums = !pass.sum_strides.empty();
  std::optional<int> transposed;
  if (!sums && ElementCount(kernel.extents) >= options.min_packed_elements)
    transposed = TransposedAxis(kernel);

  Layout layout;
  ChoosePacks(pass, options, layout);
  for (int axis = 0; axis < kernel.extents.size(); ++axis) {
    const bool swept = sums ? pass.sum_strides[axis] == 0 : axis == transposed;
    (swept ? layout.swept_axes : layout.kept_axes).push_back(axis);
    (swept ? layout.swept_packs : layout.kept_packs) *= layout.packs[axis];
  }
  layout.is_map = !sums && !transposed;
  if (!layout.is_map) ChooseTiles(transposed.has_value(), layout);
  if (layout.is_map ? ElementCount(kernel.extents) >= options.min_packed_elements
                    : layout.swept_packs > 1)
    layout.unroll = ChooseUnroll(kernel, layout);
  return layout;
}

}  // namespace fanfold::kernels::cuda
