#include "kernels/cuda/codegen/launch_writer.h"

#include <algorithm>
#include <array>
#include <bit>

namespace fanfold::kernels::cuda {

static_assert(std::endian::native == std::endian::little, "a narrow field is a word's low bytes");

int Lowering::AddScratch(int64_t bytes) {
  scratch_bounds.push_back(AddBytes(scratch_bounds.back(), RoundUp(bytes, 16)));
  lowered.scratch_bytes = std::max(lowered.scratch_bytes, scratch_bounds.back());
  return static_cast<int>(plan.slots.size() + scratch_bounds.size() - 2);
}

std::string_view TypeName(DType dtype) {
  constexpr std::array<std::string_view, kAllDTypes.size()> kNames = {
      "float",   "double",  "Float16", "BFloat16", "int8_t",
      "uint8_t", "int32_t", "int64_t", "uint8_t"};
  return kNames[static_cast<size_t>(dtype)];
}

int64_t MaxOffset(const Shape& extents, const Shape& strides) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < extents.size(); ++axis)
    offset += (extents[axis] - 1) * strides[axis];
  return offset;
}

LaunchWriter::LaunchWriter(Lowering& lowering, std::string_view header, int64_t largest_index)
    : lowering_(lowering), first_fault_(lowering.lowered.faults.size()) {
  // An unsigned index below 2^31 can step past its end without overflowing.
  const bool narrow = largest_index <= lowering.options.max_narrow_index;
  launch_.source = base::Cat("#include \"kernels/cuda/codegen/device/", header, "\"\n",
                             "namespace fanfold::kernels::cuda {\n", "struct Parameter {\n",
                             "  using Index = ", narrow ? "uint32_t" : "uint64_t", ";\n");
  launch_.relocations.push_back({0, KernelLaunch::Relocation::kFault});
  Field("Faults", "faults", {0, static_cast<int64_t>(kFirstFaultCode - first_fault_)});
}

void LaunchWriter::Field(std::string_view type, std::string_view name,
                         std::initializer_list<int64_t> words) {
  launch_.source += base::Cat("  alignas(8) ", type, " ", name, ";\n");
  launch_.words.insert(launch_.words.end(), words.begin(), words.end());
}

// Computes the constants for Granlund and Montgomery's division by multiplication. Only a 32-bit
// Index uses them.
void LaunchWriter::Axis(std::string_view name, int64_t size) {
  int64_t divider = 0;
  if (size <= INT32_MAX) {
    const int64_t shift = std::bit_width(static_cast<uint64_t>(size - 1));
    divider = shift << 32 | ((((int64_t{1} << shift) - size) << 32) / size + 1);
  }
  Field("Axis<Index>", name, {size, divider});
}

void LaunchWriter::Pointer(std::string_view element, std::string_view name, int slot,
                           int64_t offset_bytes) {
  const int64_t scratch = slot - std::ssize(lowering_.plan.slots);
  launch_.relocations.push_back({static_cast<int>(launch_.words.size()),
                                 scratch < 0 ? slot : KernelLaunch::Relocation::kScratch});
  Field(base::Cat(element, "*"), name,
        {offset_bytes + (scratch < 0 ? 0 : lowering_.scratch_bounds[scratch])});
}

int LaunchWriter::AddFault(const Instruction& instruction) {
  std::vector<Fault>& faults = lowering_.lowered.faults;
  faults.push_back(FaultOf(instruction));
  return static_cast<int>(faults.size() - 1 - first_fault_);
}

void LaunchWriter::Finish(std::string_view skeleton, int64_t tasks) {
  launch_.source += base::Cat(
      members_, "};\n", "static_assert(sizeof(Parameter) == ", 8 * launch_.words.size(),
      " && kBlockThreads == ", kBlockThreads, ");\n",
      "extern \"C\" __global__ void __launch_bounds__(kBlockThreads, FANFOLD_MIN_BLOCKS)\n",
      kEntryPoint, "(const __grid_constant__ Parameter p) {\n",
      "  if (!p.faults.InAnEarlierLaunch()) ", skeleton, "(p);\n}\n}\n");
  launch_.blocks = std::clamp<int64_t>(tasks, 1, lowering_.options.max_blocks);
  lowering_.lowered.steps.emplace_back(std::move(launch_));
}

}  // namespace fanfold::kernels::cuda
