#include "server/rounds/core/arithmetic.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>

#include "base/compression/reduce.h"
#include "base/status.h"
#include "kernels/core/invocation.h"
#include "kernels/core/primitive.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/cpu_device.h"

namespace fanfold::server {
namespace {

using kernels::Buffer;
using Terms = std::vector<Arithmetic::Term>;

constexpr int64_t kPlanCacheBytes = 16 << 20;

absl::Status NoMean() { return base::Invalid("every rank's weight is 0, so there is no mean"); }

// Writes the program of one reduction.
class Formula {
 public:
  Formula(ReduceOp op, DType dtype, DType out_dtype, int64_t count, const Terms& terms)
      : dtype_(dtype), out_dtype_(out_dtype) {
    std::vector<std::string> values;
    for (const Arithmetic::Term& term : terms)
      values.push_back(Input({dtype, {count}, term.elements}));
    const bool greatest = op == ReduceOp::kMax || op == ReduceOp::kSum;
    if (dtype == DType::kBool) {
      program.outputs = {Chain(greatest ? "logical_or" : "logical_and", values)};
    } else if (op == ReduceOp::kMin || op == ReduceOp::kMax) {
      program.outputs = {Chain(greatest ? "maximum" : "minimum", values)};
    } else if (op == ReduceOp::kProduct) {
      program.outputs = {Product(values)};
    } else {
      program.outputs = {Sum(std::move(values), terms, op == ReduceOp::kMean)};
    }
  }

  kernels::Program program;
  std::vector<kernels::Input> inputs;

 private:
  std::string Input(kernels::Tensor tensor) {
    return inputs.emplace_back(kernels::Input{base::Cat("x", inputs.size()), std::move(tensor)})
        .name;
  }

  // An input and not a constant, so that changing weights compile nothing.
  std::string Number(double value) {
    const DType wide = kernels::WideDType(dtype_);
    const Buffer memory(Buffer(), numbers_.emplace_back().bytes.data());
    const auto whole = IsFloat(wide) ? 0 : static_cast<int64_t>(value);
    IsFloat(wide) ? std::memcpy(memory.get(), &value, 8) : std::memcpy(memory.get(), &whole, 8);
    return Input({wide, {}, memory});
  }

  std::string Node(const char* op, std::span<const std::string> operands,
                   std::vector<kernels::Attribute> attributes = {}) {
    std::string name = base::Cat("y", program.nodes.size());
    program.nodes.push_back(
        {op, {operands.begin(), operands.end()}, {name}, std::move(attributes)});
    return name;
  }

  std::string Cast(const std::string& value, DType dtype) {
    return Node("cast", {&value, 1}, {{"dtype", std::string(DTypeName(dtype))}});
  }

  std::string Chain(const char* op, std::span<const std::string> values) {
    // A single value is combined with itself, which turns any byte of a bool into 0 or 1.
    std::string result =
        Node(op, std::array{values[0], values[std::min<size_t>(1, values.size() - 1)]});
    for (size_t i = 2; i < values.size(); ++i) result = Node(op, std::array{result, values[i]});
    return result;
  }

  std::string Product(std::span<const std::string> values) {
    const DType wide = kernels::WideDType(dtype_);
    std::string product = Cast(values[0], wide);
    for (const std::string& value : values.subspan(1))
      product = Node("mul", std::array{product, Cast(value, wide)});
    return Cast(product, out_dtype_);
  }

  std::string Sum(std::vector<std::string> values, const Terms& terms, bool mean) {
    const bool weighted = std::ranges::any_of(
        terms, [](const auto& term) { return term.weight != 1 || term.scale != 1; });
    if (!weighted && !mean && out_dtype_ == dtype_ && values.size() <= kernels::kMaxAddends)
      return Node("add_n", values);
    double total = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = Cast(values[i], kernels::WideDType(dtype_));
      if (weighted)
        values[i] = Node("mul", std::array{values[i], Number(terms[i].weight * terms[i].scale)});
      total += terms[i].weight;
    }
    // A longer add_n would sum as a tree, and not in rank order.
    for (size_t first = 0; first + 1 < values.size();) {
      const size_t count = std::min<size_t>(values.size() - first, kernels::kMaxAddends);
      values[first + count - 1] = Node("add_n", std::span(values).subspan(first, count));
      first += count - 1;
    }
    return Cast(mean ? Node("div", std::array{values.back(), Number(total)}) : values.back(),
                out_dtype_);
  }

  struct alignas(8) Scalar {
    std::array<std::byte, 8> bytes;
  };

  const DType dtype_, out_dtype_;
  std::deque<Scalar> numbers_;
};

// No op divides integers by a float. The mean is exact for whole weights up to 2^53, and otherwise
// is taken about the first term, so that integers which agree are kept.
template <typename T>
void IntegerMean(const Terms& terms, std::span<T> out) {
  __extension__ using Wide = __int128;
  const auto element = [](const Arithmetic::Term& term, size_t i) {
    return reinterpret_cast<const T*>(term.elements.get())[i];
  };
  const bool equal =
      std::ranges::all_of(terms, [&](const auto& term) { return term.weight == terms[0].weight; });
  const bool whole = std::ranges::all_of(terms, [](const auto& term) {
    return term.weight == std::trunc(term.weight) && term.weight < 0x1p53;
  });
  for (size_t i = 0; i < out.size(); ++i) {
    if (equal || whole) {
      Wide sum = 0, total = 0;
      for (const Arithmetic::Term& term : terms) {
        const Wide weight = equal ? 1 : static_cast<int64_t>(term.weight);
        sum += weight * element(term, i);
        total += weight;
      }
      out[i] = static_cast<T>(sum / total);
    } else {
      const auto first = static_cast<long double>(element(terms[0], i));
      long double sum = 0, total = 0;
      for (const Arithmetic::Term& term : terms) {
        sum += term.weight * (element(term, i) - first);
        total += term.weight;
      }
      out[i] = kernels::Convert<T>(first + sum / total);
    }
  }
}

// No op of the kernels is bitwise. Each byte is combined by itself, and any but 0 is a true bool.
template <typename Combine>
void CombineBytes(const Terms& terms, bool bools, std::span<uint8_t> out, Combine combine) {
  for (const Arithmetic::Term& term : terms) {
    const auto* in = reinterpret_cast<const uint8_t*>(term.elements.get());
    const bool first = &term == terms.data();
    for (size_t i = 0; i < out.size(); ++i) {
      const uint8_t byte = bools ? static_cast<uint8_t>(in[i] != 0) : in[i];
      out[i] = first ? byte : combine(out[i], byte);
    }
  }
}

void Bitwise(ReduceOp op, const Terms& terms, bool bools, std::span<uint8_t> out) {
  if (op == ReduceOp::kAnd) return CombineBytes(terms, bools, out, std::bit_and<uint8_t>());
  if (op == ReduceOp::kOr) return CombineBytes(terms, bools, out, std::bit_or<uint8_t>());
  CombineBytes(terms, bools, out, std::bit_xor<uint8_t>());
}

}  // namespace

Arithmetic::Arithmetic(kernels::BufferPool& pool)
    : pool_(pool),
      device_(kernels::MakeInlineCpuDevice()),
      plans_(*device_, pool, kPlanCacheBytes) {}

absl::Status Arithmetic::Reduce(ReduceOp op, DType dtype, int64_t count, std::vector<Term> terms,
                                const Buffer& out, std::optional<DType> out_dtype) {
  // A worker with no samples may well hold NaN.
  std::erase_if(terms, [](const Term& term) { return term.weight == 0; });
  if (terms.empty()) {
    if (op == ReduceOp::kMean) return NoMean();
    std::memset(out.get(), 0, count * ElementBytes(out_dtype.value_or(dtype)));
    return absl::OkStatus();
  }
  if (IsBitwise(op)) {
    const size_t bytes = count * ElementBytes(dtype);
    Bitwise(op, terms, dtype == DType::kBool, {reinterpret_cast<uint8_t*>(out.get()), bytes});
    return absl::OkStatus();
  }
  if (op == ReduceOp::kMean && !IsFloat(dtype) && dtype != DType::kBool) {
    kernels::VisitDType(dtype, [&]<typename T>(T) {
      if constexpr (std::is_integral_v<T>)
        IntegerMean(terms, kernels::Tensor{dtype, {count}, out}.elements<T>());
    });
    return absl::OkStatus();
  }
  const Formula formula(op, dtype, out_dtype.value_or(dtype), count, terms);
  return Run(formula.program, formula.inputs, {&out, 1});
}

absl::Status Arithmetic::ReduceEncoded(ReduceOp op, base::Compression format, int64_t count,
                                       std::span<const Term> terms, const Buffer& out,
                                       std::optional<DType> out_dtype) {
  std::vector<base::EncodedTerm> encoded;
  encoded.reserve(terms.size());
  double total = 0;
  for (const Term& term : terms) {
    if (term.weight != 0) encoded.push_back({term.elements.get(), term.weight * term.scale});
    total += term.weight;
  }
  if (op == ReduceOp::kMin || op == ReduceOp::kMax) {
    base::ExtremeOfEncoded(format, encoded, op == ReduceOp::kMax, count, out.get());
    return absl::OkStatus();
  }
  const bool mean = op == ReduceOp::kMean;
  if (mean && encoded.empty()) return NoMean();
  // Formula::Sum only scales a lone term, which keeps a -0. Its add_n starts from +0.
  const bool only_scaled = encoded.size() == 1 && (mean || total != 1);
  base::SumEncoded(format, {encoded, only_scaled ? -0.0 : 0.0, mean ? total : 1}, count, out_dtype,
                   out.get());
  return absl::OkStatus();
}

absl::Status Arithmetic::Update(kernels::Node update, DType dtype, int64_t count,
                                const Buffer& gradient, std::span<const Change> state) {
  constexpr size_t kAdamStep = 3;
  std::vector<kernels::Input> inputs;
  std::vector<Buffer> results;
  for (size_t i = 0; i < state.size(); ++i) {
    const std::string name = base::Cat("s", i);
    kernels::Tensor tensor{dtype, {count}, state[i].before};
    if (i == kAdamStep) tensor = {DType::kInt64, {}, state[i].before};
    inputs.push_back({name, std::move(tensor), kernels::Input::Kind::kResident, name});
    results.push_back(state[i].after);
    update.inputs.push_back(name);
  }
  inputs.push_back({"g", {dtype, {count}, gradient}});
  update.inputs.insert(update.inputs.begin() + 1, "g");
  update.outputs = {"update"};
  return Run({{std::move(update)}}, inputs, results);
}

absl::Status Arithmetic::Run(const kernels::Program& program,
                             std::span<const kernels::Input> inputs,
                             std::span<const Buffer> results) {
  std::shared_ptr<const kernels::Executable> executable =
      plans_.Find(kernels::ProgramKey(program), inputs);
  if (executable == nullptr) {
    FANFOLD_ASSIGN_OR_RETURN(executable, plans_.Add(program, inputs));
  }
  kernels::Invocation invocation(executable);
  for (const kernels::Result& output : executable->plan.outputs)
    invocation.Place(output.slot, results[0]);
  for (const kernels::Result& update : executable->plan.updates)
    invocation.Place(update.slot, results[update.updated_input]);
  FANFOLD_RETURN_IF_ERROR(invocation.Bind(program, inputs, pool_));
  device_->RunInline({std::move(executable), {&invocation.launch()}, [] {}});
  return invocation.launch().status;
}

}  // namespace fanfold::server
