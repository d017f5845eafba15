// The record of every op applied while a program compiles, which differentiation reads backwards.

#ifndef FANFOLD_KERNELS_OPS_TRACE_H_
#define FANFOLD_KERNELS_OPS_TRACE_H_

#include <deque>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "kernels/ops/op_call.h"

namespace fanfold::kernels {

// After the first failure nothing more is applied, and every result is a meaningless scalar. So
// formulas can chain ops without checking each one.
class Trace {
 public:
  struct Entry {
    TermId term = 0;
    DType dtype = DType::kFloat32;

    // Whether it is an input with no dtype yet. Its term is then 0, unless it is folded.
    bool plain = false;

    int input = -1;  // The index of the request's input that it is, if any.

    // If set, the gradient flows back through this call's derivative.
    const OpCall* call = nullptr;

    Value same_as;  // Otherwise the gradient passes unchanged to this value, if set.
  };

  struct Update {
    int input;
    TermId term;
  };

  // Bounds the time and memory of compiling, which nested gradients would grow exponentially.
  static constexpr int kMaxEntries = 1 << 21;

  // Writes to `graph`, which must outlive the trace. An error from the graph's meter fails the
  // trace.
  Trace(std::span<const Input> inputs, Graph& graph);

  Graph& graph() { return graph_; }
  const Graph& graph() const { return graph_; }
  const Entry& operator[](int id) const { return entries_[id]; }
  int size() const { return static_cast<int>(entries_.size()); }
  const absl::Status& status() const { return status_; }
  const std::vector<Update>& updates() const { return updates_; }
  const std::vector<int>& zero_tested_inputs() const { return zero_tested_; }

  // With `fold`, an input that passes CanFold becomes a constant.
  Value AddInput(int index, bool fold);
  Value Wrap(TermId term, DType dtype);

  // Returns a new value equal to `value`, whose gradient passes unchanged to `same_as`.
  Value Alias(Value value, Value same_as);
  Value Alias(Value value) { return Alias(value, value); }

  // Checks the number of operands and their dtypes, gives plain ones a dtype, and runs the formula.
  // `results` is how many the caller expects.
  Values Apply(const Op& op, Values operands, std::vector<Attribute> attributes, int results = 1);

  // Gives a plain input the dtype `dtype`, or by default the one that its kind of number suggests.
  // Other values are returned unchanged.
  Value Typed(Value value, std::optional<DType> dtype = std::nullopt);

  // For a plain input, returns the typed values made from it so far. Any other value is its own
  // only use.
  Values Uses(Value value) const;

  // Makes `value` the new content of `target`, a resident input. Returns it as it will be stored.
  Value AddUpdate(Value target, std::string_view operand, Value value);

  // Adds 1 to a resident counter and returns its new value. Any number of nodes may share one
  // counter, which still rises only once.
  Value CountStep(Value step);

  Value Fail(absl::Status status);

 private:
  Value Record(const Entry& entry);
  Value TypedFill(Value value, DType dtype);
  void TypeOperands(const Op& op, Values& operands, const std::vector<Attribute>& attributes);

  const std::span<const Input> inputs_;
  Graph& graph_;
  ScopedHeap heap_;
  std::deque<Entry> entries_;
  std::deque<OpCall> calls_;
  absl::Status status_;
  absl::flat_hash_map<int, Values> uses_;  // By plain input: its typed values.
  // By updated resident tensor: its new value if CountStep gave it, and otherwise no value.
  absl::flat_hash_map<std::string, Value> updated_;
  std::vector<Update> updates_;
  std::vector<int> zero_tested_;
};

// Whether a plain input is the single number +0.
bool IsPlainZero(const Tensor& tensor);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_TRACE_H_
