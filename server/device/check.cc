#include "server/device/check.h"

#include <algorithm>
#include <cmath>

#include "absl/synchronization/notification.h"
#include "base/status.h"
#include "kernels/compiler/compile.h"
#include "kernels/core/invocation.h"
#include "kernels/core/scalar.h"

namespace fanfold::server {
namespace {

using kernels::Tensor;

// Two devices may round differently, and add a product's terms in another order. The bound for
// float32 is far above that, and still below what TF32 loses. For 16 bits it is one step.
double ToleranceOf(DType dtype) {
  if (dtype == DType::kFloat64) return 1e-13;
  if (dtype == DType::kFloat32) return 1e-5;
  if (dtype == DType::kFloat16) return 0x1p-10;
  return dtype == DType::kBFloat16 ? 0x1p-7 : 0;
}

absl::StatusOr<std::vector<Tensor>> RunSample(
    kernels::Device& device, const std::shared_ptr<const kernels::Executable>& executable,
    const kernels::Program& program, std::span<const kernels::Input> inputs,
    kernels::BufferPool& pool) {
  kernels::Invocation invocation(executable);
  FANFOLD_RETURN_IF_ERROR(invocation.Bind(program, inputs, pool));
  absl::Notification done;
  device.RunInline({executable, {&invocation.launch()}, [&done] { done.Notify(); }});
  done.WaitForNotification();
  FANFOLD_RETURN_IF_ERROR(invocation.launch().status);
  std::vector<Tensor> results;
  for (const kernels::Result& output : executable->plan.outputs)
    results.push_back(invocation.tensor(output));
  return results;
}

// Returns the largest difference, relative to the largest of the CPU's elements.
absl::StatusOr<double> CompareResults(const Tensor& card, const Tensor& cpu) {
  return kernels::VisitDType(cpu.dtype, [&]<typename T>(T) -> absl::StatusOr<double> {
    const auto at = [](const Tensor& tensor, int64_t i) {
      return kernels::Convert<double>(reinterpret_cast<const T*>(tensor.data.get())[i]);
    };
    const int64_t size = cpu.size();
    double scale = 0, worst = 0;
    for (int64_t i = 0; i < size; ++i) scale = std::max(scale, std::fabs(at(cpu, i)));
    for (int64_t i = 0; i < size; ++i) {
      const double error = std::fabs(at(card, i) - at(cpu, i)) / scale;
      if (!(error <= ToleranceOf(cpu.dtype))) {
        return absl::DataLossError(base::Cat(
            "element ", i, " is ", at(card, i), " on the GPU, and ", at(cpu, i),
            " on the CPU, where rounding allows a difference of ", scale * ToleranceOf(cpu.dtype)));
      }
      worst = std::max(worst, error);
    }
    return worst;
  });
}

bool SameBits(const Tensor& a, const Tensor& b) { return std::ranges::equal(a.bytes(), b.bytes()); }

}  // namespace

absl::StatusOr<SampleFigures> CheckSample(const Sample& sample, kernels::Device& card,
                                          kernels::Device& cpu, int runs) {
  kernels::BufferPool pool(kernels::kTooManyBytes);
  const kernels::Program& program = sample.program;
  FANFOLD_ASSIGN_OR_RETURN(const auto inputs, sample.MakeInputs(pool));
  FANFOLD_ASSIGN_OR_RETURN(const auto on_cpu, kernels::CompileFor(cpu, program, inputs));
  FANFOLD_ASSIGN_OR_RETURN(const auto on_card, kernels::CompileFor(card, program, inputs));
  SampleFigures figures{0, HUGE_VAL, kernels::InputAndResultBytes(on_card->plan)};
  std::vector<Tensor> first;
  for (int run = 0; run < runs; ++run) {
    const double before = card.memory()->usage().compute_seconds;
    FANFOLD_ASSIGN_OR_RETURN(const auto results, RunSample(card, on_card, program, inputs, pool));
    figures.seconds = std::min(figures.seconds, card.memory()->usage().compute_seconds - before);
    if (run == 0) first = results;
    if (!std::ranges::equal(results, first, SameBits))
      return absl::DataLossError("two runs on the GPU gave different bits");
  }
  FANFOLD_ASSIGN_OR_RETURN(const auto expected, RunSample(cpu, on_cpu, program, inputs, pool));
  for (size_t i = 0; i < expected.size(); ++i) {
    FANFOLD_ASSIGN_OR_RETURN(const double error, CompareResults(first[i], expected[i]));
    figures.error = std::max(figures.error, error);
  }
  return figures;
}

absl::Status CheckCard(kernels::Device& card, kernels::Device& cpu) {
  for (const Sample& sample : Samples(kSmallestSampleBytes)) {
    FANFOLD_RETURN_IF_ERROR(
        base::Annotate(CheckSample(sample, card, cpu, /*runs=*/2).status(),
                       base::Cat(card.Describe().instruction_set,
                                 " failed its check of the sample ", base::Quote(sample.name))));
  }
  return absl::OkStatus();
}

}  // namespace fanfold::server
