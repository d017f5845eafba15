#include "kernels/ops/trace.h"

#include <algorithm>

#include "kernels/core/numbers.h"
#include "kernels/core/scalar.h"
#include "kernels/ops/sparse_sums.h"

namespace fanfold::kernels {
namespace {

using Role = Operand::Role;

absl::Status CheckOperandCount(const Op& op, size_t count) {
  const std::string_view last = op.operands.back().name;
  const size_t most = op.operands.size();
  const size_t least = last.ends_with('?') ? most - 1 : most;
  if (count >= least && (count <= most || last.ends_with("..."))) return absl::OkStatus();
  std::string names;
  for (const Operand& operand : op.operands)
    names += base::Cat(names.empty() ? "" : ", ", operand.name);
  return base::Invalid("takes the operands (", names, "), but was given ", count);
}

absl::Status CheckDomain(Domain domain, DType dtype) {
  const auto needs = [&](const char* what) {
    return base::Invalid("needs ", what, ", not ", DTypeName(dtype));
  };
  if (domain == Domain::kNumbers && dtype == DType::kBool) return needs("numbers");
  if (domain == Domain::kFloats && !IsFloat(dtype)) return needs("a float dtype");
  if (domain == Domain::kBools && dtype != DType::kBool) return needs("bool");
  return absl::OkStatus();
}

DType DefaultDType(DType held) { return IsFloat(held) ? DType::kFloat32 : held; }

}  // namespace

bool IsPlainZero(const Tensor& tensor) {
  return tensor.size() == 1 && tensor.data != nullptr &&
         std::ranges::all_of(tensor.bytes(), [](std::byte b) { return b == std::byte{0}; });
}

Trace::Trace(std::span<const Input> inputs, Graph& graph)
    : inputs_(inputs), graph_(graph), heap_(graph.meter()) {
  // Entry 0 is the value that Fail returns.
  entries_.push_back({graph_.Scalar(0, DType::kFloat32)});
}

Value Trace::Fail(absl::Status status) {
  status_.Update(std::move(status));
  return {this, 0};
}

Value Trace::Record(const Entry& entry) {
  if (size() >= kMaxEntries || graph_.size() >= kMaxEntries) {
    return Fail(absl::ResourceExhaustedError(base::Cat(
        "the program and its gradients expand past the limit of ", kMaxEntries, " values")));
  }
  status_.Update(heap_.Hold(kDequeEntryBytes<Entry>));
  entries_.push_back(entry);
  return {this, size() - 1};
}

Value Trace::Wrap(TermId term, DType dtype) { return Record({term, dtype}); }

Value Trace::Alias(Value value, Value same_as) {
  return Record({.term = value.term(), .dtype = value.dtype(), .same_as = same_as});
}

Value Trace::AddInput(int index, bool fold) {
  const auto& [dtype, shape, data] = inputs_[index].tensor;
  const bool plain = inputs_[index].kind == Input::Kind::kPlain;
  TermId term = 0;
  if (fold && CanFold(inputs_[index].tensor) && (data || ElementCount(shape) == 0)) {
    const std::vector<int64_t> values = LoadNumbers<int64_t>(inputs_[index].tensor);
    term = graph_.Integers(Shape(values.begin(), values.end()), dtype, shape);
  } else if (!plain) {
    // A bool from a client may be any byte, so it is loaded as uint8 and cast.
    const TermId stored = graph_.Input(index, dtype == DType::kBool ? DType::kUInt8 : dtype, shape);
    term = graph_.Cast(stored, ComputeDType(dtype));
  }
  return Record({.term = term, .dtype = dtype, .plain = plain, .input = index});
}

Values Trace::Uses(Value value) const {
  if (!entries_[value.id()].plain) return {value};
  const auto found = uses_.find(entries_[value.id()].input);
  return found == uses_.end() ? Values() : found->second;
}

Value Trace::Typed(Value value, std::optional<DType> wanted) {
  const Entry& entry = entries_[value.id()];
  if (!entry.plain) return value;
  const DType dtype = wanted.value_or(DefaultDType(entry.dtype));
  for (Value use : Uses(value)) {
    if (use.dtype() == dtype) return use;
  }
  // As the operand of a 16-bit tensor, a plain number is first rounded to that dtype.
  const Shape& shape = inputs_[entry.input].tensor.shape;
  TermId term = graph_.AddArgument({Argument::PlainInput{entry.input}, dtype}, shape);
  // A folded input keeps its argument, so that each run checks that the constant fits the dtype.
  if (entry.term != 0 && IsInteger(dtype)) term = graph_.Cast(entry.term, dtype);
  const Value typed = Wrap(graph_.Cast(term, ComputeDType(dtype)), dtype);
  status_.Update(heap_.Hold(kHashEntryBytes<decltype(uses_)::value_type>));
  uses_[entry.input].push_back(typed);
  return typed;
}

// Sums can drop a fill of zero, so zero is the only plain number that a plan specializes on.
Value Trace::TypedFill(Value value, DType dtype) {
  const Entry& entry = entries_[value.id()];
  if (!entry.plain) return value;
  status_.Update(heap_.Hold(kVectorEntryBytes<int>));
  zero_tested_.push_back(entry.input);
  const Value typed = Typed(value, dtype);
  if (!IsPlainZero(inputs_[entry.input].tensor)) return typed;
  const TermId zero = graph_.Reshape(graph_.Scalar(0, ComputeDType(dtype)), typed.shape());
  return Record({.term = zero, .dtype = dtype, .same_as = typed});
}

void Trace::TypeOperands(const Op& op, Values& operands, const std::vector<Attribute>& attributes) {
  const auto spec = [&](size_t i) -> const Operand& {
    return op.operands[std::min(i, op.operands.size() - 1)];
  };
  std::optional<DType> given;
  DType suggested = DType::kBool;  // Floats come first among dtypes, and bool last.
  for (size_t i = 0; i < operands.size(); ++i) {
    const DType dtype = operands[i].dtype();
    const bool is_state = spec(i).role == Role::kState;
    if (spec(i).role != Role::kData && !is_state) continue;
    if (is_state && given && dtype == ComputeDType(*given)) continue;
    if (entries_[operands[i].id()].plain) {
      suggested = std::min(suggested, DefaultDType(dtype));
    } else if (given.value_or(dtype) != dtype) {
      Fail(base::Invalid(
          "operands have different dtypes, ", DTypeName(*given), " and ", DTypeName(dtype),
          is_state && IsHalf(*given) ? "; optimizer state may also be float32" : "; cast one"));
    } else {
      given = dtype;
    }
  }
  const DType data = given.value_or(op.domain == Domain::kBools ? DType::kBool : suggested);
  for (size_t i = 0; i < operands.size() && status_.ok(); ++i) {
    status_.Update(graph_.meter().Work());
    Value& operand = operands[i];
    const auto expect = [&](bool holds, const char* what) {
      if (!holds)
        Fail(base::Invalid(spec(i).name, " must be ", what, ", not ", DTypeName(operand.dtype())));
    };
    switch (spec(i).role) {
      case Role::kData:
      case Role::kState:
        operand = Typed(operand, data);
        status_.Update(CheckDomain(op.domain, data));
        break;
      case Role::kCondition:
        operand = Typed(operand, DType::kBool);
        expect(operand.dtype() == DType::kBool, "bool");
        break;
      case Role::kIndex:
      case Role::kShape:
        operand = Typed(operand, DType::kInt64);
        expect(IsInteger(operand.dtype()), "integers");
        break;
      case Role::kConverted:
        operand = Typed(operand, operand.dtype());
        break;
      case Role::kFill:
        operand = TypedFill(
            operand, OpCall(op, operands, attributes).GetDType(DefaultDType(operand.dtype())));
        break;
    }
  }
}

Values Trace::Apply(const Op& op, Values operands, std::vector<Attribute> attributes, int results) {
  status_.Update(CheckOperandCount(op, operands.size()));
  if (status_.ok()) TypeOperands(op, operands, attributes);
  if (!status_.ok()) return Values(results, Value(this, 0));

  OpCall call(op, std::move(operands), std::move(attributes));
  call.named_results = results;
  Value result = op.formula(call);
  Values all = std::exchange(call.more_results, {});
  const auto activation = call.Get<std::string>("activation", "none");
  if (op.derivative == nullptr) {
    result = Alias(result);
  } else {
    status_.Update(heap_.Hold(kDequeEntryBytes<OpCall> + call.OwnedBytes()));
    result = Record({.term = result.term(),
                     .dtype = result.dtype(),
                     .call = &calls_.emplace_back(std::move(call))});
  }
  if (activation == "relu" || activation == "relu6" || activation == "relu_n1_to_1" ||
      activation == "tanh") {
    result = kernels::Apply(activation, {result});
  } else if (activation != "none") {
    Fail(base::Invalid("unknown activation ", base::Quote(activation),
                       "; use none, relu, relu6, relu_n1_to_1 or tanh"));
  }
  if (!status_.ok()) return Values(results, Value(this, 0));
  all.insert(all.begin(), result);
  return all;
}

Value Trace::AddUpdate(Value target, std::string_view operand, Value value) {
  if (!status_.ok()) return value;
  const int index = entries_[target.id()].input;
  if (index < 0 || inputs_[index].kind != Input::Kind::kResident) {
    return Fail(
        base::Invalid("can update only a resident tensor, given directly as an input, which ",
                      operand, " is not"));
  }
  const std::string& name = inputs_[index].resident_name;
  if (!updated_.try_emplace(name).second) {
    return Fail(base::Invalid("resident tensor ", base::Quote(name), " is updated twice"));
  }
  if (!BroadcastsTo(value.shape(), target.shape())) {
    return Fail(base::Invalid("a value of shape ", FormatShape(value.shape()), " does not fit ",
                              base::Quote(name), ", of shape ", FormatShape(target.shape())));
  }
  const TermId sparse = ScatterChange(graph_, value.term());
  const TermId stored = graph_.Broadcast(graph_.Narrow(sparse, target.dtype()), target.shape());
  status_.Update(heap_.Hold(kVectorEntryBytes<Update> +
                            kHashEntryBytes<decltype(updated_)::value_type> + HeapBytes(name)));
  updates_.push_back({index, stored});
  return Wrap(graph_.Cast(stored, ComputeDType(target.dtype())), target.dtype());
}

Value Trace::CountStep(Value step) {
  const int index = entries_[step.id()].input;
  const auto earlier = index < 0 ? updated_.end() : updated_.find(inputs_[index].resident_name);
  if (earlier != updated_.end() && earlier->second) return earlier->second;
  const Value counted = AddUpdate(step, "step", step + 1);
  if (status_.ok()) updated_[inputs_[index].resident_name] = counted;
  return counted;
}

}  // namespace fanfold::kernels
