// The named workloads and their references. Inputs are small multiples of a power of two, so every
// product and every sum in double is exact, and the server must give the same bits.

#include <functional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cpp/fail.h"
#include "client/load/all_reduce.h"
#include "client/load/workload.h"

namespace fanfold::load {
namespace {

// op(x, row), with `row` repeated along the last axis of x.
template <typename Op>
Tensor WithRow(const Tensor& x, const Tensor& row, Op op) {
  const std::span<float> xs = x.values<float>();
  const std::span<float> rows = row.values<float>();
  std::vector<float> y(xs.size());
  for (size_t start = 0; start < y.size(); start += rows.size()) {
    for (size_t i = 0; i < rows.size(); ++i) y[start + i] = op(xs[start + i], rows[i]);
  }
  return {x.shape(), std::move(y)};
}

// The sums of term(i) over the flat indices i of x that share a place on its last axis.
template <typename Term>
Tensor SumColumns(const Tensor& x, const Shape& shape, Term term) {
  std::vector<double> sums(x.shape().back());
  for (size_t start = 0; start < x.size(); start += sums.size()) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += term(start + i);
  }
  return {shape, std::vector<float>(sums.begin(), sums.end())};
}

std::vector<Tensor> AddReference(const std::vector<Tensor>& inputs) {
  return {WithRow(inputs[0], inputs[1], std::plus())};
}

std::vector<Tensor> SumReference(const std::vector<Tensor>& inputs) {
  const std::span<float> x = inputs[0].values<float>();
  return {SumColumns(inputs[0], {inputs[0].shape().back()}, [&](size_t i) { return x[i]; })};
}

std::vector<Tensor> MulGradReference(const std::vector<Tensor>& inputs) {
  const std::span<float> x = inputs[0].values<float>();
  const std::span<float> g = inputs[2].values<float>();
  return {WithRow(inputs[2], inputs[1], std::multiplies()),
          SumColumns(inputs[0], inputs[1].shape(), [&](size_t i) { return x[i] * g[i]; })};
}

struct Named {
  WorkloadSpec spec;
  std::string description;
};

std::vector<Named> AllNamed() {
  constexpr DType kF32 = DType::kFloat32;
  const auto add = [](const char* name, int64_t rows, int64_t columns) {
    return Named{
        {name, "add", {{kF32, {rows, columns}}, {kF32, {columns}}}, {}, false, AddReference},
        base::Cat("[", rows, ",", columns, "] + [", columns, "]")};
  };
  const WorkloadSpec::Input activations{kF32, {501, 1, 32, 1280}};
  return {add("small", 8, 8),
          add("medium", 256, 256),
          add("large", 8192, 1024),
          add("transfer", 16384, 1024),
          {{"reduce", "sum_to", {{kF32, {8192, 1024}}}, {{"shape", {1024}}}, false, SumReference},
           "[8192,1024] summed to [1024]"},
          {{"backward",
            "mul",
            {activations, {kF32, {1, 1, 1, 1280}}, activations},
            {},
            true,
            MulGradReference},
           "both gradients of [501,1,32,1280] * [1,1,1,1280]"}};
}

}  // namespace

WorkloadSpec NamedWorkload(const std::string& name) {
  std::vector<std::string> names;
  for (Named& named : AllNamed()) {
    if (named.spec.name == name) return std::move(named.spec);
    names.push_back(named.spec.name);
  }
  names.emplace_back(kAllReduceWorkload);
  internal::FailInvalid("unknown workload ", base::Quote(name), "; the workloads are ",
                        absl::StrJoin(names, ", "));
}

std::string DescribeWorkloads() {
  std::string text;
  for (const auto& [spec, description] : AllNamed()) {
    absl::StrAppendFormat(&text, "  %-10s %s\n", spec.name, description);
  }
  absl::StrAppendFormat(&text, "  %-10s the ranks of a job sum --size bytes in place\n",
                        kAllReduceWorkload);
  return text;
}

}  // namespace fanfold::load
