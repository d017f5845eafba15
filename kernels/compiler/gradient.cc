#include "kernels/compiler/gradient.h"

#include <algorithm>
#include <map>

namespace fanfold::kernels {
namespace {

constexpr int64_t kMaxVisits = int64_t{1} << 27;

Values SourcesOf(const Trace::Entry& entry) {
  if (entry.call.op() != nullptr) return entry.call.operands();
  return entry.same_as ? Values{entry.same_as} : Values{};
}

Value Total(const Values& parts) { return parts.size() == 1 ? parts[0] : Apply("add_n", parts); }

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

Values Differentiator::Gradients(Value y, Value upstream, const Values& xs) {
  y = trace_.Typed(y);
  Values gradients(xs.size());
  if (!IsFloat(y.dtype())) return gradients;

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
  std::vector<bool> flags(y.id() + 1 - first);
  const auto varies = [&](Value value) { return value.id() >= first && flags[value.id() - first]; };
  for (Value x : xs) {
    for (Value use : trace_.Uses(x)) {
      if (use.id() <= y.id()) flags[use.id() - first] = IsFloat(use.dtype());
    }
  }
  for (int id = first; id <= y.id(); ++id) {
    if (IsFloat(trace_[id].dtype) && std::ranges::any_of(SourcesOf(trace_[id]), varies))
      flags[id - first] = true;
  }

  // Latest first, so that a value has all its parts by its turn.
  std::map<int, Values, std::greater<>> parts = {{y.id(), {Seed(y, upstream)}}};
  for (auto& [id, own] : parts) {
    if (!trace_.status().ok()) return gradients;
    own = {Total(own)};
    const Call& call = trace_[id].call;
    const Values sources = SourcesOf(trace_[id]);
    for (int i = 0; i < sources.size() && trace_.status().ok(); ++i) {
      if (!varies(sources[i])) continue;
      Value part =
          call.op() != nullptr ? call.op()->derivative(call, own[0], {&trace_, id}, i) : own[0];
      if (part.shape() != sources[i].shape()) part = SumTo(part, sources[i].shape());
      parts[sources[i].id()].push_back(part);
    }
  }

  for (size_t i = 0; i < xs.size(); ++i) {
    Values found;  // A plain number has one for each dtype that it was used as.
    for (Value use : trace_.Uses(xs[i])) {
      if (!parts.contains(use.id())) continue;
      const Value part = parts[use.id()][0];
      found.push_back(found.empty() ? part : Cast(part, found[0].dtype()));
    }
    if (!found.empty()) gradients[i] = trace_.Alias(Total(found));
  }
  return gradients;
}

}  // namespace fanfold::kernels
