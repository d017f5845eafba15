#include "kernels/cpu/tile_program.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/core/scalar.h"

namespace fanfold::kernels::cpu {
namespace {

// Small enough that a tile of each tensor, and those being prefetched, fit in L1, and large enough
// to pay for a call.
int64_t TileSize(const FusedKernel& kernel, bool folds_in_place) {
  if (std::ranges::count(kernel.outputs, DType::kFloat64, [&](const FusedKernel::Output& output) {
        return kernel.code[output.value].dtype;
      }) > 0)
    return 256;
  if (folds_in_place) return 1024;
  const Shape dense = DenseStrides(kernel.extents);
  const auto tensors = std::ranges::count(kernel.inputs, dense, &Access::strides);
  if (tensors <= 3) return 512;
  // Memory idles while a long expression is computed, so its tiles must pass quickly.
  return kernel.code.size() > 2 * tensors ? 128 : 256;
}

double CostOf(const Instruction& instruction) {
  using enum Primitive;
  const Primitive op = instruction.op;
  if (op == kPow || op == kFloorDiv || op == kFloorMod || !FailureOf(op, instruction.dtype).empty())
    return 64;
  if (op == kExp || op == kLog || op == kTanh) return 2.0 * ElementBytes(instruction.dtype);
  return op == kConstant ? 0 : std::max<double>(1, instruction.operands.size() / 2.0);
}

// A sum of bfloat16 widens as it loads, and needs no cast before it.
void SkipWidening(FusedKernel& kernel) {
  const auto adds_cast = [](const FusedKernel::Output& output) {
    return output.value == 1 &&
           (output.ending == Primitive::kSum || output.ending == Primitive::kMean);
  };
  if (kernel.code.size() != 2 || kernel.code[0].dtype != DType::kBFloat16 ||
      kernel.code[1].op != Primitive::kCast || !IsFloat(kernel.code[1].dtype) ||
      IsHalf(kernel.code[1].dtype) || !std::ranges::all_of(kernel.outputs, adds_cast)) {
    return;
  }
  kernel.code.pop_back();
  for (FusedKernel::Output& output : kernel.outputs) output.value = 0;
}

class TileLowering {
 public:
  explicit TileLowering(FusedKernel kernel) : kernel_(std::move(kernel)) {
    SkipWidening(kernel_);
    program_.folds_in_place =
        kernel_.code.size() == 1 && kernel_.code[0].op == Primitive::kLoad &&
        kernel_.inputs[kernel_.code[0].input].strides == DenseStrides(kernel_.extents) &&
        std::ranges::all_of(kernel_.outputs, &FusedKernel::Output::reduces);
    program_.extents = kernel_.extents;
    program_.grid = PlanGrid(kernel_, TileSize(kernel_, program_.folds_in_place));
    program_.accesses = kernel_.inputs;
    program_.stream = ChooseStream();
  }

  TileProgram Lower() && {
    CountUses();
    for (int value = 0; value < kernel_.code.size(); ++value) AddValue(value);
    for (FusedKernel::Output& output : kernel_.outputs) {
      if (variation_[output.value] != Variation::kElement) output.value = Expand(output.value);
      program_.accesses.push_back(output.access);
      output.reduces() ? AddReduction(output) : AddStore(output);
      program_.cost_per_element += 1;
    }
    std::erase_if(program_.computes, [&](const TileProgram::Compute& compute) {
      return uses_[compute.step.result] == 0;
    });
    AssignRegisters();
    PlanTraffic(TrafficBytes(kernel_), program_);
    return std::move(program_);
  }

 private:
  // What a value differs by.
  enum class Variation : uint8_t { kNothing, kTile, kElement };

  const Tiling& tiling() const { return program_.grid.tiling; }
  int last_operand() const { return static_cast<int>(program_.accesses.size()) - 1; }

  int64_t Reserve(int64_t bytes) {
    return std::exchange(program_.workspace_bytes, program_.workspace_bytes + RoundUp(bytes, 64));
  }

  void AddValue(int value) {
    const Instruction& instruction = kernel_.code[value];
    if (instruction.op == Primitive::kConstant) {
      variation_.push_back(AddConstant(value));
    } else {
      variation_.push_back(IsLeaf(instruction.op) ? AddLoad(value)
                                                  : AddCompute(value, Variation::kNothing));
    }
    if (variation_.back() == Variation::kElement) program_.cost_per_element += CostOf(instruction);
  }

  Variation AddConstant(int value) {
    const Instruction& instruction = kernel_.code[value];
    TileProgram::Constant constant{value, 0, ChooseGather(ElementBytes(instruction.dtype))};
    VisitDType(instruction.dtype, [&]<typename T>(T) {
      const T element = IsFloat(instruction.dtype)
                            ? Convert<T>(std::bit_cast<double>(instruction.bits))
                            : Convert<T>(instruction.bits);
      std::memcpy(&constant.element, &element, sizeof(element));
    });
    program_.constants.push_back(constant);
    return Variation::kNothing;
  }

  Variation AddLoad(int value) {
    using Mode = TileProgram::Load::Mode;
    const Instruction& instruction = kernel_.code[value];
    const Access& input = kernel_.inputs[instruction.input];
    const int64_t bytes = ElementBytes(input.dtype);
    const int64_t size =
        1 + OffsetOf(ElementCount(kernel_.extents) - 1, kernel_.extents, input.strides);
    TileProgram::Load load{Mode::kGathered,
                           instruction.input,
                           value,
                           bytes,
                           size,
                           tiling().RunsOf(kernel_.extents, input.strides, 8),
                           ChooseGather(bytes)};
    if (load.runs.length == 0 && load.runs.stride <= 1)
      load.mode = load.runs.stride == 0 ? Mode::kUniform : Mode::kInPlace;
    if (instruction.op == Primitive::kIota) load.mode = Mode::kIota;
    const bool scalar = load.mode == Mode::kUniform && size == 1;
    (scalar ? program_.scalars : program_.loads).push_back(load);
    if (scalar) return Variation::kNothing;
    return load.mode == Mode::kUniform ? Variation::kTile : Variation::kElement;
  }

  void CountUses() {
    uses_.resize(kernel_.code.size());
    paired_.resize(kernel_.code.size());
    overtaken_.resize(kernel_.code.size());
    for (const Instruction& instruction : kernel_.code) {
      for (int operand : instruction.operands) ++uses_[operand];
    }
    for (const FusedKernel::Output& output : kernel_.outputs) ++uses_[output.value];
  }

  // Takes over the work of an operand that nothing else needs, if one loop can do both. A
  // comparison is always taken, since packing and unpacking its bytes costs more than comparing
  // again. The values in between are overtaken: an input that one of them may replace is now read
  // after it.
  Step::Function Pair(int value) {
    Instruction& outer = kernel_.code[value];
    for (int position = 0; position < outer.operands.size(); ++position) {
      const int taken = outer.operands[position];
      const Instruction& inner = kernel_.code[taken];
      if (IsLeaf(inner.op) || paired_[taken] || variation_[taken] != Variation::kElement ||
          kernel_.code[inner.operands[0]].dtype != outer.dtype ||
          (uses_[taken] > 1 && !IsComparison(inner.op)))
        continue;
      const Step::Function function = ChoosePairedStep(inner.op, outer.op, position, outer.dtype);
      if (function == nullptr) continue;
      outer.operands.erase(outer.operands.begin() + position);
      outer.operands.insert(outer.operands.begin(), inner.operands.begin(), inner.operands.end());
      --uses_[taken];
      paired_[value] = true;
      std::fill(overtaken_.begin() + taken + 1, overtaken_.begin() + value, true);
      return function;
    }
    return nullptr;
  }

  Variation AddCompute(int value, Variation variation) {
    const Instruction& instruction = kernel_.code[value];
    Step step{Pair(value), static_cast<uint16_t>(value)};
    if (step.function == nullptr) {
      step.function = ChooseStep(instruction.op, kernel_.code[instruction.operands.back()].dtype,
                                 instruction.dtype);
    }
    for (int operand : instruction.operands) {
      step.operands[step.arity] = operand;
      step.advance[step.arity++] = variation_[operand] == Variation::kElement ? kStrip : 0;
      variation = std::max(variation, variation_[operand]);
    }
    const Fault fault{FailureOf(instruction.op, instruction.dtype), instruction.origin};
    (variation == Variation::kNothing ? program_.invariants : program_.computes)
        .push_back({step, variation != Variation::kElement, fault});
    return variation;
  }

  // A copy of a uniform value that fills the tile.
  int Expand(int value) {
    kernel_.code.push_back({Primitive::kCast, kernel_.code[value].dtype, {value}});
    uses_.push_back(1);
    overtaken_.push_back(false);
    const int copy = static_cast<int>(kernel_.code.size()) - 1;
    variation_.push_back(AddCompute(copy, Variation::kElement));
    return copy;
  }

  void AddStore(const FusedKernel::Output& output) {
    const int64_t bytes = ElementBytes(output.access.dtype);
    const bool taken =
        std::ranges::count(program_.stores, output.value, &TileProgram::Store::value) > 0;
    program_.stores.push_back(
        {last_operand(), output.value, bytes,
         !taken && !overtaken_[output.value] && !IsLeaf(kernel_.code[output.value].op)});
  }

  void AddReduction(const FusedKernel::Output& output) {
    const DType dtype = kernel_.code[output.value].dtype;
    TileProgram::Reduction reduction{last_operand(), output.value, output.ending,
                                     output.access.dtype};
    reduction.size = OutputSize(kernel_, output);
    reduction.splits = program_.grid.Splits(output);
    if (output.ending == Primitive::kMean) {
      const int64_t count = ElementCount(kernel_.extents) / reduction.size;
      reduction.divisor = static_cast<double>(count);
    }
    // Within a tile, a box's accumulators are laid out as the output is.
    reduction.runs = tiling().RunsOf(kernel_.extents, output.access.strides, 1);
    reduction.fold = ChooseFold(output.ending, dtype, reduction.runs);
    reduction.round = ChooseRound(reduction.splits > 1 ? WideDType(dtype) : reduction.dtype);
    reduction.sums_offset = Reserve(8 * program_.grid.Footprint(output));
    if (StacksTiles(kernel_, tiling(), output)) {
      reduction.fold = ChooseFold(output.ending, dtype, Contiguous());
      reduction.unstack = ChooseFold(output.ending, WideDType(dtype), reduction.runs);
      reduction.stack_offset = Reserve(8 * tiling().size());
    }
    if (reduction.splits > 1) {
      reduction.scratch_offset = program_.scratch_bytes;
      program_.scratch_bytes =
          AddBytes(program_.scratch_bytes, RoundUp(8 * reduction.splits * reduction.size, 64));
    }
    program_.reductions.push_back(std::move(reduction));
  }

  // Leaves and uniform values keep their registers from tile to tile. The rest pass theirs on after
  // their last use, so that few lines of L1 are in play.
  void AssignRegisters() {
    const std::vector<Instruction>& code = kernel_.code;
    std::vector<size_t> last_use(code.size());
    for (size_t value = 0; value < code.size(); ++value) {
      for (int operand : code[value].operands) last_use[operand] = value;
    }
    for (const FusedKernel::Output& output : kernel_.outputs) last_use[output.value] = code.size();
    const auto shared = [&](size_t value) {
      return !IsLeaf(code[value].op) && variation_[value] == Variation::kElement;
    };
    std::array<std::vector<int64_t>, 9> free;  // By element size.
    for (size_t value = 0; value < code.size(); ++value) {
      for (int operand : code[value].operands) {
        if (!shared(operand) || last_use[operand] != value) continue;
        last_use[operand] = 0;
        free[ElementBytes(code[operand].dtype)].push_back(program_.registers[operand]);
      }
      const int64_t bytes = ElementBytes(code[value].dtype);
      if (shared(value) && uses_[value] == 0) {
        program_.registers.push_back(0);
      } else if (shared(value) && !free[bytes].empty()) {
        program_.registers.push_back(free[bytes].back());
        free[bytes].pop_back();
      } else {
        const int64_t size = variation_[value] == Variation::kElement
                                 ? RoundUp(tiling().size(), kStrip) + kStrip
                                 : kStrip;
        program_.registers.push_back(Reserve(size * bytes));
      }
    }
  }

  FusedKernel kernel_;
  std::vector<int> uses_;
  std::vector<bool> paired_, overtaken_;  // See Pair.
  std::vector<Variation> variation_;
  TileProgram program_;
};

}  // namespace

TileProgram LowerToTiles(FusedKernel kernel) { return TileLowering(std::move(kernel)).Lower(); }

}  // namespace fanfold::kernels::cpu
