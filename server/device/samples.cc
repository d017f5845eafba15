#include "server/device/samples.h"

#include <random>

#include "base/status.h"
#include "kernels/core/scalar.h"

namespace fanfold::server {
namespace {

using enum DType;
using kernels::Node;
using kernels::Shape;

constexpr int64_t kSampleWidth = 256;

// A program of one node, whose operands are the inputs in order.
Sample OneOp(std::string name, std::string op, std::vector<Sample::Operand> operands,
             std::vector<kernels::Attribute> attributes = {}) {
  Node node{std::move(op), {}, {"result"}, std::move(attributes)};
  for (const Sample::Operand& operand : operands) node.inputs.push_back(operand.name);
  return {std::move(name), std::move(operands), {{std::move(node)}, {"result"}}};
}

// The op's result, and its gradients for the first two operands, given the last as upstream.
Sample WithGradients(std::string name, std::string op, std::vector<Sample::Operand> operands) {
  Sample sample = OneOp(std::move(name), std::move(op), std::move(operands));
  auto& inputs = sample.program.nodes[0].inputs;
  Node grad{"grad", {"result", inputs.back(), inputs[0], inputs[1]}, {"first", "second"}};
  inputs.pop_back();
  sample.program.nodes.push_back(std::move(grad));
  sample.program.outputs = {"result", "first", "second"};
  return sample;
}

}  // namespace

absl::StatusOr<std::vector<kernels::Input>> Sample::MakeInputs(kernels::BufferPool& pool) const {
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::vector<kernels::Input> inputs;
  for (const Operand& operand : operands) {
    FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor tensor,
                             pool.AllocateTensor(operand.dtype, operand.shape));
    kernels::VisitDType(operand.dtype, [&]<typename T>(T) {
      for (T& element : tensor.elements<T>()) {
        const double share = static_cast<double>(random()) / std::minstd_rand::modulus;
        element = kernels::Convert<T>(operand.low + (operand.high - operand.low) * share);
      }
    });
    inputs.push_back({operand.name, tensor});
  }
  return inputs;
}

std::vector<Sample> Samples(int64_t bytes) {
  // Rows are odd in number, so that the last block of a launch is not full.
  const auto rows = [&](DType dtype) { return bytes / kSampleWidth / ElementBytes(dtype) | 1; };
  const auto matrix = [&](const char* name, DType dtype, double bound = 1) {
    return Sample::Operand{name, dtype, {rows(dtype), kSampleWidth}, -bound, bound};
  };
  const auto row = [](const char* name, DType dtype) {
    return Sample::Operand{name, dtype, {kSampleWidth}, 0.5, 2};
  };
  const auto along = [](int64_t axis) {
    return std::vector<kernels::Attribute>{{"axes", Shape{axis}}};
  };
  const Sample::Operand x = matrix("x", kFloat32), g = matrix("g", kFloat32);
  const int64_t count = x.shape[0];

  // Over 256 updates, so that sorting them takes a merge too.
  const int64_t updates = std::max<int64_t>(count, 301);
  const int64_t narrow = kSampleWidth * count / updates;

  std::vector<Sample> samples = {
      OneOp("add of a row", "add", {x, row("b", kFloat32)}),
      OneOp("mul in bfloat16", "mul", {matrix("x", kBFloat16), row("b", kBFloat16)}),
      OneOp("div in float16", "div", {matrix("x", kFloat16), row("b", kFloat16)}),
      OneOp("floor_div in int32", "floor_div",
            {matrix("x", kInt32, 1000), {"b", kInt32, {kSampleWidth}, 1, 9}}),
      OneOp("pow in float64", "pow", {row("x", kFloat64), matrix("y", kFloat64)}),
      OneOp("gelu", "gelu", {matrix("x", kFloat32, 4)}),
      OneOp("transpose", "transpose", {x}),
      OneOp("sum of rows", "sum", {x}, along(1)),
      OneOp("sum of columns", "sum", {x}, along(0)),
      OneOp("max of rows in bfloat16", "max", {matrix("x", kBFloat16)}, along(1)),
      WithGradients("mul and its gradients", "mul", {x, row("b", kFloat32), g}),
      WithGradients("outer sum and its gradients", "add",
                    {{"column", kFloat32, {count, 1}}, row("b", kFloat32), g}),
      OneOp("softmax", "softmax", {matrix("x", kFloat32, 4)}),
      WithGradients("layer_norm and its gradients", "layer_norm",
                    {x, row("weight", kFloat32), row("bias", kFloat32), g}),
      OneOp("cumsum", "cumsum", {x}),
      OneOp("gather", "gather", {x, {"indices", kInt64, {count}, 0, static_cast<double>(count)}}),
      OneOp("scatter_nd_add", "scatter_nd_add",
            {{"x", kFloat32, {updates, narrow}},
             {"indices", kInt64, {updates, 1}, 0, static_cast<double>(updates)},
             {"updates", kFloat32, {updates, narrow}}})};
  for (const DType dtype : {kFloat32, kFloat64, kFloat16, kBFloat16, kInt64}) {
    const double bound = IsFloat(dtype) ? 1 : 100;
    samples.push_back(
        OneOp(base::Cat("matmul in ", DTypeName(dtype)), "matmul",
              {matrix("a", dtype, bound), {"b", dtype, {kSampleWidth, 16}, -bound, bound}}));
  }
  return samples;
}

}  // namespace fanfold::server
