// The compiler refuses a program or plans it, and neither its passes nor writing results over
// inputs changes what the plan computes. An input is a RunRequest as text. A tensor's listed
// numbers repeat to fill its shape; a program too large to run is only compiled.

#include <cmath>
#include <cstring>

#include "base/status.h"
#include "kernels/compiler/compile.h"
#include "kernels/compiler/explain.h"
#include "kernels/core/invocation.h"
#include "kernels/core/numbers.h"
#include "kernels/cpu/cpu_device.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/programs.h"

namespace fanfold::fuzz {
namespace {

using Inputs = std::vector<kernels::Input>;
using Tensors = std::vector<kernels::Tensor>;

constexpr int64_t kMostElements = 1 << 13;
constexpr double kMostRunCost = 1 << 18;

kernels::Program ProgramOf(const v1::Program& given) {
  kernels::Program program{{}, {given.outputs().begin(), given.outputs().end()}};
  for (const v1::Node& node : given.nodes()) {
    program.nodes.push_back({node.op(),
                             {node.inputs().begin(), node.inputs().end()},
                             {node.outputs().begin(), node.outputs().end()}});
    for (const v1::Attribute& attribute : node.attributes()) {
      kernels::Attribute::Value value =
          kernels::Shape(attribute.ints().begin(), attribute.ints().end());
      if (attribute.has_integer()) value = attribute.integer();
      if (attribute.has_number()) value = attribute.number();
      if (attribute.has_flag()) value = attribute.flag();
      if (attribute.has_text()) value = attribute.text();
      program.nodes.back().attributes.push_back({attribute.name(), value});
    }
  }
  return program;
}

template <typename T>
absl::Status Repeat(const google::protobuf::RepeatedField<T>& listed, kernels::Tensor& tensor) {
  std::vector<T> numbers(tensor.size());
  for (int i = 0; i < numbers.size(); ++i)
    numbers[i] = listed.empty() ? static_cast<T>(i % 2) : listed[i % listed.size()];
  return kernels::StoreNumbers(std::span<const T>(numbers), tensor.dtype, tensor.data.get());
}

absl::StatusOr<Inputs> InputsOf(const v1::RunRequest& request, kernels::BufferPool& pool) {
  Inputs inputs;
  for (const v1::Tensor& given : request.inputs()) {
    kernels::Input& input = inputs.emplace_back(kernels::Input{given.name()});
    kernels::Tensor& tensor = input.tensor;
    tensor.shape.assign(given.shape().begin(), given.shape().end());
    FANFOLD_RETURN_IF_ERROR(base::CheckedElementCount(tensor.shape).status());
    if (given.dtype().empty()) {
      input.kind = kernels::Input::Kind::kPlain;
      tensor.dtype = given.floats().empty() ? DType::kInt64 : DType::kFloat64;
    } else {
      FANFOLD_ASSIGN_OR_RETURN(tensor.dtype, base::ParseDType(given.dtype()));
      if (given.has_resident()) input.kind = kernels::Input::Kind::kResident;
      input.resident_name = given.resident();
    }
    if (tensor.size() > kMostElements) continue;
    FANFOLD_ASSIGN_OR_RETURN(tensor.data, pool.Allocate(tensor.byte_count()));
    FANFOLD_RETURN_IF_ERROR(given.floats().empty() ? Repeat(given.ints(), tensor)
                                                   : Repeat(given.floats(), tensor));
  }
  return inputs;
}

// The outputs that exist, and then the updates.
absl::StatusOr<Tensors> Execute(kernels::Device& device,
                                const std::shared_ptr<const kernels::Executable>& executable,
                                const kernels::Program& program, const Inputs& inputs,
                                kernels::BufferPool& pool, bool in_place) {
  const kernels::Plan& plan = executable->plan;
  kernels::Invocation invocation(executable);
  std::vector<bool> lent(inputs.size());
  for (int slot = 0; in_place && slot < plan.slots.size(); ++slot) {
    for (const int input : plan.slots[slot].may_overwrite) {
      if (lent[input] || invocation.placed(slot)) continue;
      lent[input] = true;
      invocation.Place(slot, inputs[input].tensor.data);
    }
  }
  FANFOLD_RETURN_IF_ERROR(invocation.Bind(program, inputs, pool));
  device.RunInline({executable, {&invocation.launch()}, [] {}});
  FANFOLD_RETURN_IF_ERROR(invocation.launch().status);
  Tensors tensors;
  for (const auto* results : {&plan.outputs, &plan.updates}) {
    for (const kernels::Result& result : *results) {
      if (result.slot != kernels::Result::kAbsent) tensors.push_back(invocation.tensor(result));
    }
  }
  return tensors;
}

// The passes may change the order of a sum of floats.
bool SumsFloats(const kernels::Plan& plan) {
  return std::ranges::any_of(plan.kernels, [](const kernels::Kernel& kernel) {
    const auto* fused = std::get_if<kernels::FusedKernel>(&kernel.work);
    if (fused == nullptr) return std::holds_alternative<kernels::MatmulKernel>(kernel.work);
    return std::ranges::any_of(fused->outputs, [](const auto& output) {
      return IsFloat(output.access.dtype) && (output.store_op == kernels::Primitive::kSum ||
                                              output.store_op == kernels::Primitive::kMean);
    });
  });
}

void RequireSame(const Tensors& a, const Tensors& b, bool values, std::string_view promise) {
  Require(a.size() == b.size(), promise);
  for (size_t i = 0; i < a.size(); ++i) {
    Require(a[i].dtype == b[i].dtype && a[i].shape == b[i].shape, promise, "result ", i);
    if (!values || std::memcmp(a[i].data.get(), b[i].data.get(), a[i].byte_count()) == 0) continue;
    Require(IsFloat(a[i].dtype), promise, "result ", i);
    const auto xs = kernels::LoadNumbers<double>(a[i]), ys = kernels::LoadNumbers<double>(b[i]);
    for (size_t at = 0; at < xs.size(); ++at) {
      Require(xs[at] == ys[at] || (std::isnan(xs[at]) && std::isnan(ys[at])), promise, "result ", i,
              " has ", xs[at], " and ", ys[at], " at ", at);
    }
  }
}

bool RunCompiler(std::string_view text) {
  static const auto device = kernels::MakeInlineCpuDevice();
  kernels::BufferPool pool(8 << 20);
  v1::RunRequest request;
  if (!FromText(text, request)) return false;
  const kernels::Program program = ProgramOf(request.program());
  const absl::StatusOr<Inputs> inputs = InputsOf(request, pool);
  if (!inputs.ok()) return false;

  absl::StatusOr<kernels::Plan> plan = kernels::Compile(program, *inputs);
  if (!plan.ok()) {
    Require(absl::IsInvalidArgument(plan.status()) || absl::IsResourceExhausted(plan.status()),
            "a refused program is invalid, or over a limit", plan.status());
    return false;
  }
  const auto fused = *device->Prepare(*std::move(plan));
  Require(kernels::Explain(*fused, program, *inputs).peak_bytes >= 0, "sizes do not overflow");
  plan = kernels::Compile(program, *inputs, {.optimize = false});
  Require(plan.ok(), "what compiles with the passes does without them", plan.status());
  const auto plain = *device->Prepare(*std::move(plan));
  if (std::max(fused->cost, plain->cost) > kMostRunCost ||
      std::ranges::any_of(*inputs, [](const auto& input) { return !input.tensor.data; }))
    return true;

  const auto expected = Execute(*device, plain, program, *inputs, pool, false);
  const auto found = Execute(*device, fused, program, *inputs, pool, false);
  const auto overwritten = Execute(*device, fused, program, *inputs, pool, true);
  for (const auto* results : {&expected, &found, &overwritten}) {
    if (absl::IsResourceExhausted(results->status())) return false;
  }
  const bool exact = !SumsFloats(plain->plan);
  Require(found.ok() == overwritten.ok() && (!exact || found.ok() == expected.ok()),
          "a program fails in every way that it is run, or in none", expected.status(), "\n",
          found.status(), "\n", overwritten.status());
  if (!expected.ok() || !found.ok()) return false;
  RequireSame(*expected, *found, exact, "the passes change no result");
  RequireSame(*found, *overwritten, true, "writing over inputs changes no result");
  return true;
}

std::vector<std::string> CompilerSeeds() {
  std::vector<std::string> seeds;
  for (const v1::RunRequest& request : ExampleRequests()) seeds.push_back(ToText(request));
  return seeds;
}

}  // namespace

const Target kCompilerTarget = {"compiler", RunCompiler, CompilerSeeds, MutateText<v1::RunRequest>};

}  // namespace fanfold::fuzz
