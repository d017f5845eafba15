#include "kernels/cuda/codegen/pass_printer.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "kernels/cuda/codegen/operations.h"

namespace fanfold::kernels::cuda {
namespace {

using base::Cat;

std::string PackType(const Access& access) {
  return Cat("Pack<", TypeName(access.dtype), ", kLanes>");
}

// In the source, in3 and out3 are tensors, x3 and y3 their values for one pack, and v3 an
// instruction's value for one lane. Accesses with equal strides share one offset, such as at3.
class PassPrinter {
 public:
  PassPrinter(const Pass& pass, const Layout& layout, Lowering& lowering)
      : pass_(pass),
        kernel_(pass.kernel),
        layout_(layout),
        out_(lowering, layout.is_map ? "map.h" : "reduce.h",
             std::max(LargestIndex(kernel_), ElementCount(layout.packs))) {}

  void Print(const MeanCounts& counts) {
    PrintFields();
    PrintTypes();
    PrintFetch();
    PrintCompute();
    if (layout_.is_map)
      return out_.Finish("Map",
                         CeilDiv(layout_.kept_packs, int64_t{kBlockThreads} * layout_.unroll));
    PrintTiles();
    PrintCombine();
    PrintWrite(counts);
    out_.Finish("Reduce", layout_.tiles * layout_.chunks);
  }

 private:
  bool Crosses(const FusedKernel::Output& output) const {
    return output.reduces() && !pass_.Accumulates(output);
  }

  std::string SumType(const FusedKernel::Output& output, int lanes) const {
    return AccumulatorType(output.store_op, kernel_.code[output.value].dtype, lanes);
  }

  size_t OffsetNumber(const Access& access) const {
    return std::ranges::find(offsets_, access.strides) - offsets_.begin();
  }
  std::string At(const Access& access) const { return Cat("point.at", OffsetNumber(access)); }
  std::string Gap(const Access& access) const {
    const int64_t gap = layout_.LaneGap(access.strides);
    return gap <= 1 ? Cat(gap) : Cat("gap", OffsetNumber(access));
  }

  // Whether an input is one value for the whole pack.
  bool Uniform(const Access& input) const { return layout_.LaneGap(input.strides) == 0; }

  void PrintFields() {
    const int64_t extent = kernel_.extents[layout_.pack_axis];
    const int64_t packs = layout_.axis_packs;
    const int64_t lanes = layout_.lanes;
    if (layout_.adjacent) {
      out_.Field("LaneCounts<Index>", "counts", {extent / lanes, packs, lanes, extent % lanes});
    } else {
      out_.Field("LaneCounts<Index>", "counts",
                 {extent % packs, packs, extent / packs + 1, extent / packs});
    }
    out_.Index("kept_packs", layout_.kept_packs);
    for (const std::vector<int>* axes : {&layout_.kept_axes, &layout_.swept_axes}) {
      for (size_t i = 1; i < axes->size(); ++i)
        out_.Axis(Cat("axis", (*axes)[i]), layout_.packs[(*axes)[i]]);
    }
    for (size_t i = 0; i < kernel_.inputs.size(); ++i) {
      const Access& input = kernel_.inputs[i];
      AddOffset(input);
      if (input.slot != Access::kNoSlot)
        out_.Pointer(Cat("const ", TypeName(input.dtype)), Cat("in", i), input);
    }
    for (size_t i = 0; i < kernel_.outputs.size(); ++i) {
      const Access& access = kernel_.outputs[i].access;
      if (!kernel_.outputs[i].reduces()) AddOffset(access);
      out_.Pointer(TypeName(access.dtype), Cat("out", i), access);
    }
    if (ChecksIndices(kernel_)) AddOffset(Points());
  }

  // An access whose offset is a point's position in the kernel.
  Access Points() const { return {Access::kNoSlot, DType::kInt64, DenseStrides(kernel_.extents)}; }

  std::string LaneAt(const Access& access) const {
    return Cat(At(access), " + LaneOffset(j, point.count, ", Gap(access), ")");
  }

  void AddOffset(const Access& access) {
    if (OffsetNumber(access) < offsets_.size()) return;
    offsets_.push_back(access.strides);
    const int64_t gap = layout_.LaneGap(access.strides);
    if (gap > 1) out_.Index(Gap(access), gap);
  }

  void PrintTypes() {
    out_.Line("static constexpr int kLanes = ", layout_.lanes, ", kUnroll = ", layout_.unroll, ";");
    out_.Line("struct Point {");
    out_.Line("  int count;");
    if (pass_.crossed) out_.Line("  Index warp;");
    for (size_t i = 0; i < offsets_.size(); ++i) out_.Line("  Index at", i, ";");
    for (size_t i = 0; i < kernel_.inputs.size(); ++i) {
      const Access& input = kernel_.inputs[i];
      if (input.slot == Access::kNoSlot) continue;
      out_.Line("  ", Uniform(input) ? Cat(TypeName(input.dtype)) : PackType(input), " x", i, ";");
    }
    out_.Line("};");
    out_.Line("struct Sums {");
    ForEachSum([&](size_t i, const FusedKernel::Output& output) {
      const int lanes = layout_.KeepsLanes() ? layout_.lanes : 1;
      out_.Line("  ", SumType(output, lanes), " y", i, ";");
    });
    out_.Line("};");
  }

  template <typename Visitor>
  void ForEachSum(Visitor visit) const {
    for (size_t i = 0; i < kernel_.outputs.size(); ++i) {
      if (pass_.Accumulates(kernel_.outputs[i])) visit(i, kernel_.outputs[i]);
    }
  }

  void PrintCoordinates(const std::vector<int>& axes, std::string_view flat) {
    for (size_t i = axes.size(); i-- > 0;) {
      out_.Line("  [[maybe_unused]] const Index i", axes[i], " = ",
                i == 0 ? Cat(flat) : Cat("axis", axes[i], ".PopCoordinate(", flat, ")"), ";");
    }
  }

  // Returns the terms of an offset over `axes`, and adds a field for each stride.
  std::string OffsetTerms(std::string_view name, const Shape& strides,
                          const std::vector<int>& axes) {
    std::string terms;
    for (int axis : axes) {
      out_.Index(Cat(name, "_stride", axis), strides[axis]);
      terms += Cat(" + i", axis, " * ", name, "_stride", axis);
    }
    return terms;
  }

  void PrintFetch() {
    out_.Line("__forceinline__ void Fetch(Index kept, Index swept, Point& point) const {");
    const size_t rank = kernel_.extents.size();
    PrintCoordinates(layout_.kept_axes, "kept");
    PrintCoordinates(layout_.swept_axes, "swept");
    std::vector<int> axes(rank);
    std::iota(axes.begin(), axes.end(), 0);
    for (size_t i = 0; i < offsets_.size(); ++i) {
      out_.Line("  point.at", i, " = 0",
                OffsetTerms(Cat("at", i), layout_.PackStrides(offsets_[i]), axes), ";");
    }
    if (layout_.lanes == 1 && !pass_.crossed) {
      out_.Line("  point.count = 1;");
    } else {
      out_.Line("  point.count = counts.At(i", layout_.pack_axis, ");");
    }
    if (pass_.crossed) {
      const auto crossing = std::ranges::find_if(
          kernel_.outputs, [&](const FusedKernel::Output& output) { return Crosses(output); });
      axes.pop_back();
      out_.Line("  point.warp = i", rank - 1, " / kWarpThreads",
                OffsetTerms("warp", crossing->access.strides, axes), ";");
      out_.Line("  if (point.count == 0) return;");
    }
    PrintLoads();
    out_.Line("}");
  }

  // One branch serves all contiguous inputs, so that their loads are in flight together.
  void PrintLoads() {
    std::string aligned, whole, by_lane;
    for (size_t i = 0; i < kernel_.inputs.size(); ++i) {
      const Access& input = kernel_.inputs[i];
      if (input.slot == Access::kNoSlot) continue;
      const std::string address = Cat("in", i, " + ", At(input));
      const std::string load =
          Cat("point.x", i, ".Load(", address, ", ", Gap(input), ", point.count);");
      if (Uniform(input)) {
        out_.Line("  point.x", i, " = in", i, "[", At(input), "];");
      } else if (layout_.LaneGap(input.strides) > 1) {
        out_.Line("  ", load);
      } else {
        aligned += Cat(" && point.x", i, ".Aligned(", address, ")");
        whole += Cat("\n      point.x", i, ".LoadWhole(", address, ");");
        by_lane += Cat("\n      ", load);
      }
    }
    if (aligned.empty()) return;
    out_.Line("  if (point.count == kLanes", aligned, ") {", whole);
    out_.Line("  } else {", by_lane);
    out_.Line("  }");
  }

  void PrintCompute() {
    out_.Line("__forceinline__ void Compute(const Point& point, Sums& sums) const {");
    std::string lane_updates, stores, crossings;
    for (size_t i = 0; i < kernel_.outputs.size(); ++i) {
      const FusedKernel::Output& output = kernel_.outputs[i];
      const Access& access = output.access;
      if (!output.reduces()) {
        out_.Line("  ", PackType(access), "::Lanes y", i, ";");
        lane_updates += Cat("\n        y", i, ".lane[j] = v", output.value, ";");
        stores += Cat("\n      ", PackType(access), "::Store(y", i, ", out", i, " + ", At(access),
                      ", ", Gap(access), ", point.count);");
        continue;
      }
      lane_updates += Cat("\n        if (j < point.count) ", Crosses(output) ? "y" : "sums.y", i,
                          ".Add(j, v", output.value, ");");
      if (!Crosses(output)) continue;
      out_.Line("  ", SumType(output, 1), " y", i, ";");
      crossings += Cat("\n    y", i, ".CombineInWarp(kWarpThreads);",
                       "\n    if (threadIdx.x % kWarpThreads == 0) y", i, ".Store(out", i,
                       " + point.warp, 0, 1);");
    }
    out_.Line(pass_.crossed ? "  if (point.count > 0) {" : "  {");
    for (size_t i = 0; i < kernel_.inputs.size(); ++i) {
      if (kernel_.inputs[i].slot != Access::kNoSlot && !Uniform(kernel_.inputs[i]))
        out_.Line("    const auto x", i, " = point.x", i, ".Unpack();");
    }
    out_.Line("#pragma unroll");
    out_.Line("    for (int j = 0; j < kLanes; ++j) {");
    for (size_t i = 0; i < kernel_.code.size(); ++i)
      out_.Line("      const ", TypeName(kernel_.code[i].dtype), " v", i, " = ", Value(i), ";");
    out_.Line(lane_updates);
    out_.Line("    }", stores);
    out_.Line("  }", crossings);
    out_.Line("}");
  }

  std::string Value(size_t index) {
    const Instruction& instruction = kernel_.code[index];
    if (instruction.op == Primitive::kLoad) {
      return Uniform(kernel_.inputs[instruction.input]) ? Cat("point.x", instruction.input)
                                                        : Cat("x", instruction.input, ".lane[j]");
    }
    if (instruction.op == Primitive::kIota)
      return IotaText(kernel_, index, LaneAt(kernel_.inputs[instruction.input]), out_);
    if (instruction.op != Primitive::kCheckIndex) return OperationText(kernel_, index, out_);
    return Cat("faults.CheckedIndex(v", instruction.operands[0], ", v", instruction.operands[1],
               ", ", out_.AddFault(instruction), ", ", LaneAt(Points()), ")");
  }

  void PrintTiles() {
    out_.Index("swept_packs", layout_.swept_packs);
    out_.Index("chunk_packs", layout_.chunk_packs);
    out_.Index("tasks", layout_.tiles * layout_.chunks);
    out_.Index("groups", layout_.groups);
    out_.Axis("tiles", layout_.tiles);
    out_.Axis("depth", layout_.depth);
    out_.Axis("width", layout_.width);
  }

  void PrintCombine() {
    out_.Line("__forceinline__ void Combine(const ThreadPosition& position, Sums& sums) const {");
    ForEachSum([&](size_t i, const FusedKernel::Output&) {
      out_.Line("  sums.y", i,
                layout_.width == 1 ? ".CombineRow(position);" : ".CombineColumn(position);");
    });
    out_.Line("}");
  }

  void PrintWrite(const MeanCounts& counts) {
    out_.Line("__forceinline__ void Write(Index kept, Index chunk, Sums& sums) const {");
    const Shape& strides = pass_.sum_strides;
    if (!strides.empty()) {
      PrintCoordinates(layout_.kept_axes, "kept");
      out_.Index("sum_count", MaxOffset(kernel_.extents, strides) + 1);
      out_.Index("sum_gap", layout_.LaneGap(strides));
      out_.Line("  const Index at = chunk * sum_count",
                OffsetTerms("sum", layout_.PackStrides(strides), layout_.kept_axes), ";");
      out_.Line("  const int count = ",
                layout_.KeepsLanes() ? Cat("counts.At(i", layout_.pack_axis, ")") : "1", ";");
    }
    ForEachSum([&](size_t i, const FusedKernel::Output& output) {
      if (output.store_op == Primitive::kMean) {
        const auto count = static_cast<double>(counts.at(output.access.slot));
        out_.Field("double", Cat("divisor", i), {std::bit_cast<int64_t>(count)});
        out_.Line("  sums.y", i, ".Divide(divisor", i, ");");
      }
      out_.Line("  sums.y", i, ".Store(out", i, " + at, sum_gap, count);");
    });
    out_.Line("}");
  }

  const Pass& pass_;
  const FusedKernel& kernel_;
  const Layout& layout_;
  LaunchWriter out_;
  std::vector<Shape> offsets_;
};

}  // namespace

void PrintPass(const Pass& pass, const Layout& layout, const MeanCounts& counts,
               Lowering& lowering) {
  PassPrinter(pass, layout, lowering).Print(counts);
}

}  // namespace fanfold::kernels::cuda
