#include "kernels/compiler/gradient.h"

#include <algorithm>
#include <map>

#include "kernels/ops/sparse_sums.h"

namespace fanfold::kernels {
namespace {

constexpr int64_t kMaxVisits = int64_t{1} << 27;

std::span<const Value> SourcesOf(const Trace::Entry& entry) {
  if (entry.call != nullptr) return entry.call->operands();
  return {&entry.same_as, entry.same_as ? 1U : 0U};
}

Value Total(const Values& parts) {
  if (parts.size() == 1) return parts[0];
  const Value sum = Apply("add_n", parts);
  Trace& trace = sum.trace();
  if (!trace.status().ok()) return sum;
  TermIds terms;
  for (Value part : parts) terms.push_back(part.term());
  const std::optional<TermId> sparse = AddSparsely(trace.graph(), terms);
  return sparse ? DifferentiatedAs(trace.Wrap(*sparse, sum.dtype()), sum) : sum;
}

}  // namespace

Value Differentiator::Seed(Value y, Value upstream) {
  upstream = upstream ? trace_.Typed(upstream, y.dtype()) : y.Like(1);
  if (upstream.dtype() != y.dtype()) {
    return trace_.Fail(base::Invalid("upstream is ", DTypeName(upstream.dtype()),
                                     " but the value is ", DTypeName(y.dtype())));
  }
  if (!BroadcastsTo(upstream.shape(), y.shape())) {
    return trace_.Fail(base::Invalid("upstream of shape ", FormatShape(upstream.shape()),
                                     " does not broadcast to the value's shape ",
                                     FormatShape(y.shape())));
  }
  return BroadcastTo(upstream, y.shape());
}

// One backward pass from y, over the trace's entries from `first` on.
class Differentiator::BackwardPass {
 public:
  BackwardPass(Trace& trace, int first, Value y)
      : trace_(trace), meter_(trace.graph().meter()), heap_(meter_), first_(first), last_(y.id()) {}

  // Finds the values that depend on `xs`.
  absl::Status Mark(const Values& xs) {
    FANFOLD_RETURN_IF_ERROR(heap_.Hold((last_ - first_) / 8));
    varies_.resize(last_ + 1 - first_);
    for (Value x : xs) {
      for (Value use : trace_.Uses(x)) {
        FANFOLD_RETURN_IF_ERROR(heap_.Hold(kHashEntryBytes<decltype(totals_)::value_type>));
        totals_.try_emplace(use.id());
        if (use.id() <= last_) varies_[use.id() - first_] = IsFloat(use.dtype());
      }
    }
    for (int id = first_; id <= last_; ++id) {
      const std::span<const Value> sources = SourcesOf(trace_[id]);
      FANFOLD_RETURN_IF_ERROR(meter_.Work(1 + std::ssize(sources) / 16));
      if (IsFloat(trace_[id].dtype) &&
          std::ranges::any_of(sources, [&](Value source) { return Varies(source); }))
        varies_[id - first_] = true;
    }
    return absl::OkStatus();
  }

  // Visits the latest values first, so that all parts of a value's gradient are known when it is
  // reached.
  absl::Status Propagate(Value seed) {
    FANFOLD_RETURN_IF_ERROR(AddPart(last_, seed));
    while (!parts_.empty() && trace_.status().ok()) {
      const auto node = parts_.extract(parts_.begin());
      const int id = node.key();
      const Value total = Total(node.mapped());
      if (const auto wanted = totals_.find(id); wanted != totals_.end()) wanted->second = total;
      FANFOLD_RETURN_IF_ERROR(PassBack({&trace_, id}, total));
      FANFOLD_RETURN_IF_ERROR(heap_.Hold(-kPartBytes * std::ssize(node.mapped())));
    }
    return trace_.status();
  }

  // Returns the gradient for a use of one of the xs, or Value() if y does not depend on it.
  Value TotalOf(Value use) const {
    const auto found = totals_.find(use.id());
    return found != totals_.end() ? found->second : Value();
  }

 private:
  // Each part is counted as a whole tree node, which is more than it takes in a longer list.
  static constexpr int64_t kPartBytes = kTreeEntryBytes<std::pair<int, Values>>;

  bool Varies(Value value) const { return value.id() >= first_ && varies_[value.id() - first_]; }

  // Gives each of y's sources its part of y's gradient.
  absl::Status PassBack(Value y, Value total) {
    if (const Value logits = LogitsOf(y); logits && Varies(logits)) {
      const Shape sums = (*trace_[y.id()].call)[1].shape();
      return AddPart(logits.id(), y * (total - SumTo(total * y, sums)));
    }
    const OpCall* call = trace_[y.id()].call;
    const std::span<const Value> sources = SourcesOf(trace_[y.id()]);
    for (int i = 0; i < sources.size() && trace_.status().ok(); ++i) {
      FANFOLD_RETURN_IF_ERROR(meter_.Work());
      if (!Varies(sources[i])) continue;
      Value part = call != nullptr ? call->op()->derivative(*call, total, y, i) : total;
      if (part.shape() != sources[i].shape()) part = SumTo(part, sources[i].shape());
      FANFOLD_RETURN_IF_ERROR(AddPart(sources[i].id(), part));
    }
    return absl::OkStatus();
  }

  // If y is a softmax written by hand, e / sum(e) with e = exp(x - m), this returns x. The gradient
  // for m is then zero, but op by op it would be a sum over the row that leaves rounding errors.
  Value LogitsOf(Value y) const {
    const OpCall* quotient = trace_[y.id()].call;
    if (quotient == nullptr || quotient->op()->name != "div") return {};
    const Value powers = (*quotient)[0], sums = (*quotient)[1];
    const OpCall *sum = SkippableCall(sums, "sum"), *exp = SkippableCall(powers, "exp");
    if (sum == nullptr || exp == nullptr || (*sum)[0].id() != powers.id() ||
        sums.rank() != powers.rank())
      return {};
    const OpCall* shift = SkippableCall((*exp)[0], "sub");
    if (shift == nullptr) return {};
    const Value x = (*shift)[0], m = (*shift)[1];
    return x.shape() == y.shape() && BroadcastsTo(m.shape(), sums.shape()) &&
                   !totals_.contains(m.id())
               ? x
               : Value();
  }

  // The call that made `value`, if it is of this op and nobody asks for the value's gradient.
  const OpCall* SkippableCall(Value value, std::string_view op) const {
    const OpCall* call = trace_[value.id()].call;
    return call != nullptr && call->op()->name == op && !totals_.contains(value.id()) ? call
                                                                                      : nullptr;
  }

  absl::Status AddPart(int id, Value part) {
    parts_[id].push_back(part);
    return heap_.Hold(kPartBytes);
  }

  Trace& trace_;
  CompileMeter& meter_;
  ScopedHeap heap_;
  const int first_, last_;
  std::vector<bool> varies_;
  // For each value that is yet to be visited, the parts of its gradient so far.
  std::map<int, Values, std::greater<>> parts_;
  absl::flat_hash_map<int, Value> totals_;
};

Values Differentiator::Gradients(Value y, Value upstream, const Values& xs) {
  y = trace_.Typed(y);
  Values gradients(xs.size());
  if (!IsFloat(y.dtype())) return gradients;

  const Value seed = Seed(y, upstream);
  int first = y.id();
  for (Value x : xs) {
    for (Value use : trace_.Uses(x)) first = std::min(first, use.id());
  }
  visited_ += y.id() - first;
  if (visited_ > kMaxVisits) {
    trace_.Fail(absl::ResourceExhaustedError(
        "the program has too many gradient nodes for its size; ask one for several gradients"));
    return gradients;
  }
  BackwardPass pass(trace_, first, y);
  absl::Status status = pass.Mark(xs);
  if (status.ok()) status = pass.Propagate(seed);
  if (!status.ok()) trace_.Fail(std::move(status));

  for (size_t i = 0; i < xs.size() && trace_.status().ok(); ++i) {
    Values found;  // A plain number has one gradient for each dtype that it was used as.
    for (Value use : trace_.Uses(xs[i])) {
      if (const Value part = pass.TotalOf(use))
        found.push_back(found.empty() ? part : Cast(part, found[0].dtype()));
    }
    if (!found.empty()) gradients[i] = trace_.Alias(Total(found));
  }
  return gradients;
}

}  // namespace fanfold::kernels
