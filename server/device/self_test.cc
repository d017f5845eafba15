#include "server/device/self_test.h"

#include <sys/utsname.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/units.h"
#include "server/device/check.h"

namespace fanfold::server {
namespace {

// Several times the largest L2 cache.
constexpr int64_t kLargestSampleBytes = 256 << 20;
constexpr int kTimedRuns = 3;

// Returns the bytes a second that a copy within the card reads and writes.
absl::StatusOr<double> CopyRate(kernels::DeviceMemory& memory, int64_t bytes) {
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Buffer from, memory.Allocate(bytes));
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Buffer to, memory.Allocate(bytes));
  double fastest = HUGE_VAL;
  for (int run = 0; run < kTimedRuns; ++run) {
    FANFOLD_ASSIGN_OR_RETURN(const double seconds, memory.TimeCopy(from.get(), to.get(), bytes));
    fastest = std::min(fastest, seconds);
  }
  return 2 * static_cast<double>(bytes) / fastest;
}

absl::Status ReportSamples(kernels::Device& card, kernels::Device& cpu, int64_t host_bytes,
                           std::ostream& out) {
  const kernels::Device::Description description = card.Describe();
  const int64_t limit = card.memory()->usage().limit_bytes;
  const int64_t bytes =
      std::clamp(std::min(limit, host_bytes) / 16, kSmallestSampleBytes, kLargestSampleBytes);
  out << "- GPU: " << description.instruction_set << ", with a memory limit of "
      << base::FormatBytes(limit) << "\n- Software: " << description.software << '\n';
  FANFOLD_ASSIGN_OR_RETURN(const double copy_rate, CopyRate(*card.memory(), bytes));
  out << absl::StreamFormat("- A copy of %s within the GPU reads and writes %.0f GB/s\n\n",
                            base::FormatBytes(bytes), copy_rate / 1e9)
      << "| Sample | Result | Relative error | Kernels, us | Share of the copy's bandwidth |\n"
      << "|---|---|--:|--:|--:|\n";
  const std::vector<Sample> samples = Samples(bytes);
  int failures = 0;
  for (const Sample& sample : samples) {
    const absl::StatusOr<SampleFigures> figures = CheckSample(sample, card, cpu, kTimedRuns);
    out << "| " << sample.name << " | ";
    if (figures.ok()) {
      out << absl::StreamFormat("right | %.1e | %.0f | %.0f%% |", figures->error,
                                1e6 * figures->seconds,
                                100 * figures->bytes / figures->seconds / copy_rate);
    } else {
      ++failures;
      out << "FAILED: " << figures.status().message() << " | | | |";
    }
    out << '\n' << std::flush;
  }
  if (failures > 0)
    return absl::DataLossError(base::Cat(failures, " of ", samples.size(), " samples failed"));
  return CheckCard(card, cpu);
}

}  // namespace

bool SelfTest(const absl::StatusOr<std::unique_ptr<kernels::Device>>& card, kernels::Device& cpu,
              int64_t host_bytes, std::ostream& out) {
  utsname system{};
  uname(&system);
  out << "### Self-test of fanfold-server " FANFOLD_VERSION "\n\n"
      << "- Host: Linux " << system.release << " on " << system.machine << ", with "
      << cpu.Describe().instruction_set << '\n';
  const absl::Status status = card.ok() ? ReportSamples(**card, cpu, host_bytes, out)
                                        : base::Annotate(card.status(), "cannot open a GPU");
  out << '\n'
      << (status.ok() ? "PASSED: the GPU agrees with the CPU, and its runs repeat to the bit"
                      : base::Cat("FAILED: ", status.message()))
      << '\n';
  return status.ok();
}

}  // namespace fanfold::server
