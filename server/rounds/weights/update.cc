#include "server/rounds/weights/update.h"

#include <cmath>
#include <cstring>

#include "base/compression/codec.h"
#include "base/status.h"
#include "kernels/core/scalar.h"
#include "server/rounds/weights/finite.h"

namespace fanfold::server {
namespace {

kernels::Node CastNode(const char* from, const char* to, DType dtype) {
  return {"cast", {from}, {to}, {{"dtype", std::string(DTypeName(dtype))}}};
}

// Updates one run of one weight.
class RunUpdater {
 public:
  // `zeros` stands in for any state that does not exist yet.
  RunUpdater(const WeightUpdate& update, const ItemRun& run, const kernels::Buffer& zeros,
             JobContext& context)
      : update_(update),
        run_(run),
        zeros_(zeros),
        context_(context),
        wide_(kernels::ComputeDType(update.weight.before.dtype)) {}

  absl::Status Apply(const MergedTensors& deltas, const kernels::Node& optimizer,
                     const kernels::Buffer& adam_step) const {
    const bool leaves_master = update_.master.after.data != nullptr;
    const bool adam = !update_.averaged && IsAdam(optimizer);
    FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor mean,
                             context_.pool.AllocateTensor(wide_, {run_.count}));
    FANFOLD_RETURN_IF_ERROR(deltas.Merge(run_, wide_, mean.data));
    FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor start, Master(mean));
    const kernels::Tensor end = Part(leaves_master ? update_.master.after : update_.weight.after);
    std::vector<Arithmetic::Change> operands = {{start.data, end.data}};
    for (const WeightUpdate::Change& state : update_.state) {
      const bool was_float16 =
          adam && &state == &update_.state.back() && state.before.dtype == DType::kFloat16;
      FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor before,
                               was_float16 ? WidenAdamSquare() : Widen(state.before));
      operands.push_back({before.data, Part(state.after).data});
    }
    if (adam) operands.push_back({adam_step});
    FANFOLD_RETURN_IF_ERROR(
        context_.arithmetic.Update(update_.averaged ? kernels::Node{"assign_sub"} : optimizer,
                                   wide_, run_.count, mean.data, operands));
    if (update_.difference.encoding != nullptr) {
      FANFOLD_RETURN_IF_ERROR(MoveByDifference(end));
    } else if (leaves_master) {
      const kernels::Tensor weight = Part(update_.weight.after);
      FANFOLD_RETURN_IF_ERROR(Evaluate({CastNode("x", "y", weight.dtype)}, {{"x", end}}, weight));
    }
    return CheckFinite();
  }

 private:
  kernels::Tensor Part(const kernels::Tensor& whole) const {
    return FlatView(whole, run_.first, run_.count);
  }

  // Writes the value that the nodes name "y".
  absl::Status Evaluate(std::vector<kernels::Node> nodes, const std::vector<kernels::Input>& inputs,
                        const kernels::Tensor& out) const {
    return context_.arithmetic.Run({std::move(nodes), {"y"}}, inputs, {&out.data, 1});
  }

  absl::StatusOr<kernels::Tensor> Temporary(std::vector<kernels::Node> nodes,
                                            const std::vector<kernels::Input>& inputs) const {
    FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor out,
                             context_.pool.AllocateTensor(wide_, {run_.count}));
    FANFOLD_RETURN_IF_ERROR(Evaluate(std::move(nodes), inputs, out));
    return out;
  }

  absl::StatusOr<kernels::Tensor> Widen(const kernels::Tensor& whole) const {
    if (whole.data == nullptr) return kernels::Tensor{wide_, {run_.count}, zeros_};
    if (whole.dtype == wide_) return Part(whole);
    return Temporary({CastNode("x", "y", wide_)}, {{"x", Part(whole)}});
  }

  // Encodes the distance from the weight to the new master, and adds it as a worker will.
  absl::Status MoveByDifference(const kernels::Tensor& master) const {
    const kernels::Tensor weight = Part(update_.weight.before);
    // An infinite weight equals its master, and subtracting would give a NaN.
    FANFOLD_ASSIGN_OR_RETURN(
        const kernels::Tensor exact,
        Temporary({CastNode("weight", "wide", wide_),
                   {"equal", {"master", "wide"}, {"same"}},
                   {"sub", {"master", "wide"}, {"distance"}},
                   {"where", {"same", "zero", "distance"}, {"y"}}},
                  {{"weight", weight}, {"master", master}, {"zero", {wide_, {}, zeros_}}}));
    const base::Compression format = update_.difference.encoding->format;
    std::byte* const encoded = update_.difference.EncodedFrom(run_.first).get();
    base::Encode(format, wide_, exact.data.get(), run_.count, encoded);
    base::AddDifferences(format, encoded, run_.count, weight.dtype, weight.data.get(),
                         Part(update_.weight.after).data.get());
    return absl::OkStatus();
  }

  // The values that the step starts from.
  absl::StatusOr<kernels::Tensor> Master(const kernels::Tensor& mean) const {
    const kernels::Tensor& weight = update_.weight.before;
    if (update_.master.before.data == nullptr) return Widen(weight);
    std::vector<kernels::Input> inputs = {{"weight", Part(weight)},
                                          {"master", Part(update_.master.before)}};
    std::vector<kernels::Node> nodes = {
        CastNode("weight", "wide", wide_),
        {"equal", {"sent", "weight"}, {"current"}},
        {"where", {"current", "master", "wide"}, {update_.averaged ? "exact" : "y"}}};
    if (update_.sent.data != nullptr) {
      inputs.push_back({"sent", Part(update_.sent)});
    } else {
      nodes.insert(nodes.begin(), CastNode("master", "sent", weight.dtype));
    }
    if (!update_.averaged) return Temporary(std::move(nodes), inputs);
    // The workers' average is the rounded weight less the mean delta. The master's remainder, which
    // is its distance from the rounded weight, is dropped where it is larger than that average,
    // since it could make a small variance negative.
    inputs.push_back({"mean", mean});
    nodes.insert(nodes.end(), {{"sub", {"exact", "wide"}, {"remainder"}},
                               {"sub", {"wide", "mean"}, {"average"}},
                               {"abs", {"remainder"}, {"remainder_size"}},
                               {"abs", {"average"}, {"average_size"}},
                               {"less", {"remainder_size", "average_size"}, {"small"}},
                               {"where", {"small", "exact", "wide"}, {"y"}}});
    return Temporary(std::move(nodes), inputs);
  }

  // A checkpoint may hold Adam's state in float16, where v underflows long before m does, and
  // m / sqrt(v) would then throw the weight far away. So a v of 0 becomes the square of m, or the
  // largest number that float16 rounds to 0 if that is less. Any other v is larger than both.
  // A v that has overflowed becomes the largest float16.
  absl::StatusOr<kernels::Tensor> WidenAdamSquare() const {
    float largest_lost = 0x1p-25F, largest = 65504;
    const auto scalar = [](float& value) {
      return kernels::Tensor{
          DType::kFloat32, {}, {kernels::Buffer(), reinterpret_cast<std::byte*>(&value)}};
    };
    FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor m, Widen(update_.state.front().before));
    return Temporary({CastNode("v", "wide_v", wide_),
                      CastNode("lost", "wide_lost", wide_),
                      {"mul", {"m", "m"}, {"square"}},
                      {"minimum", {"square", "wide_lost"}, {"least"}},
                      {"maximum", {"wide_v", "least"}, {"raised"}},
                      CastNode("largest", "wide_largest", wide_),
                      {"minimum", {"raised", "wide_largest"}, {"y"}}},
                     {{"m", m},
                      {"v", Part(update_.state.back().before)},
                      {"lost", scalar(largest_lost)},
                      {"largest", scalar(largest)}});
  }

  // The state comes first, since a NaN that was put there spoils the weight too. The master is
  // next, since one of its elements spoils a whole block of a difference.
  absl::Status CheckFinite() const {
    for (const WeightUpdate::Change& state : update_.state)
      FANFOLD_RETURN_IF_ERROR(CheckFinite(state, false));
    const WeightUpdate::Change& weight = update_.weight;
    if (update_.difference.encoding != nullptr) {
      FANFOLD_RETURN_IF_ERROR(
          CheckFinite({weight.resident_name, weight.before, update_.master.after}, true));
    }
    return CheckFinite(weight, true);
  }

  // For an element of the new weight that is not finite: whether it would be without compression.
  bool OnlyItsDifferenceOverflows(int64_t index) const {
    if (update_.difference.encoding == nullptr) return false;
    const double master = ElementAt(update_.master.after, index);
    return kernels::VisitDType(update_.weight.before.dtype, [&]<typename T>(T) {
      return std::isfinite(kernels::Convert<double>(kernels::Convert<T>(master)));
    });
  }

  // Only a weight may stay infinite.
  absl::Status CheckFinite(const WeightUpdate::Change& change, bool is_weight) const {
    if (AllFinite(Part(change.after))) return absl::OkStatus();
    for (int64_t i = run_.first; i < run_.first + run_.count; ++i) {
      const double before = change.before.data != nullptr ? ElementAt(change.before, i) : 0;
      const double after = ElementAt(change.after, i);
      if (std::isfinite(after) || (is_weight && after == before)) continue;
      const kernels::Tensor& stored = is_weight ? change.before : change.after;
      const std::string element = base::Cat("element ", i, " of the resident ",
                                            NamedTensor{change.resident_name, stored}.Describe());
      if (&change == &update_.weight && OnlyItsDifferenceOverflows(i)) {
        return base::Invalid("the step was not taken, since compression to ",
                             base::CompressionName(update_.difference.encoding->format),
                             " cannot hold so large a change: ", element, " would not be finite");
      }
      if (std::isfinite(before))
        return base::Invalid("the step was not taken, since ", element, " would not be finite");
      return absl::FailedPreconditionError(base::Cat("the step was not taken, since ", element,
                                                     " is not finite; put can repair it"));
    }
    return absl::OkStatus();
  }

  const WeightUpdate& update_;
  const ItemRun& run_;
  const kernels::Buffer& zeros_;
  JobContext& context_;
  const DType wide_;
};

}  // namespace

absl::Status ComputeUpdates(std::span<const WeightUpdate> updates, const MergedTensors& deltas,
                            const kernels::Node& optimizer, const kernels::Tensor& adam_step,
                            JobContext& context) {
  const std::vector<ItemRun> runs = deltas.Runs();
  int64_t zero_count = 1;
  for (const ItemRun& run : runs) {
    const bool fresh = std::ranges::any_of(
        updates[run.item].state, [](const auto& state) { return state.before.data == nullptr; });
    if (fresh) zero_count = std::max(zero_count, run.count);
  }
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor zeros,
                           context.pool.AllocateTensor(DType::kInt64, {zero_count}));
  std::memset(zeros.data.get(), 0, zeros.byte_count());
  return context.executor.ParallelFor(runs.size(), [&](size_t i) {
    return RunUpdater(updates[runs[i].item], runs[i], zeros.data, context)
        .Apply(deltas, optimizer, adam_step.data != nullptr ? adam_step.data : zeros.data);
  });
}

}  // namespace fanfold::server
