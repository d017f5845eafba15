// The record of every op applied while a program compiles, which differentiation reads backwards.

#ifndef FANFOLD_KERNELS_OPS_TRACE_H_
#define FANFOLD_KERNELS_OPS_TRACE_H_

#include <deque>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "kernels/ops/op_call.h"

namespace fanfold::kernels {

// The first failure sticks: from then on nothing is applied, and every result is a scalar of no
// meaning. So formulas chain ops without checking each.
class Trace {
 public:
  struct Entry {
    TermId term = 0;
    DType dtype = DType::kFloat32;
    bool plain = false;            // An input with no dtype yet; its term is 0 unless it is folded.
    int input = -1;                // The request's input that this is.
    const OpCall* call = nullptr;  // If it is set, its op's derivative leads on from here.
    Value same_as;                 // Otherwise the gradient passes unchanged to this, if it is set.
  };

  struct Update {
    int input;
    TermId term;
  };

  // Bounds the time and memory of compiling, which nested gradients would grow exponentially.
  static constexpr int kMaxEntries = 1 << 21;

  // Writes to `graph`, which must outlive it. A refusal of the graph's meter is a failure.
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

  // A new value equal to `value`, whose gradient passes unchanged to `same_as`.
  Value Alias(Value value, Value same_as);
  Value Alias(Value value) { return Alias(value, value); }

  // Checks the operands' count and dtypes, gives plain ones theirs, and runs the formula.
  Values Apply(const Op& op, Values operands, std::vector<Attribute> attributes);

  // A plain input as `dtype`, or by default as its kind of number suggests. Others are unchanged.
  Value Typed(Value value, std::optional<DType> dtype = std::nullopt);

  // The typed values that have been made of a plain input so far; any other value itself.
  Values Uses(Value value) const;

  // Makes `value` the new content of `target`, a resident input. Returns it as it will be stored.
  Value AddUpdate(Value target, std::string_view operand, Value value);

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
  absl::flat_hash_map<int, Values> uses_;  // Of each plain input.
  absl::flat_hash_set<std::string> updated_names_;
  std::vector<Update> updates_;
  std::vector<int> zero_tested_;
};

// Whether a plain input is the single number +0.
bool IsPlainZero(const Tensor& tensor);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_TRACE_H_
