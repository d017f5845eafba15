// The passes, and results written over inputs, change no bit of a random program's results.

#include <gtest/gtest.h>

#include <sstream>

#include "kernels/compiler/compile.h"
#include "tests/kernels/support/property.h"

namespace fanfold::kernels::test {
namespace {

// Proposes nodes at random, and keeps those that compile.
class RandomProgram {
 public:
  // The order of a float sum may differ with the passes, so a float program adds only what has been
  // rounded to eighths.
  RandomProgram(std::vector<DType> dtypes, int64_t budget)
      : dtypes_(std::move(dtypes)), budget_(budget), shape_(PickShape(budget)) {
    AddInput(PickFrom(dtypes_), shape_);
  }

  void Grow(int nodes) {
    for (int i = 0; i < nodes; ++i) {
      const Known x = PickValue();
      const Request before = request_;
      const Name name = Propose(x);
      Request probe = request_;
      probe.program.outputs = {name};
      const absl::StatusOr<Plan> plan = Compile(probe.program, probe.inputs);
      if (!plan.ok() || ElementCount(plan->outputs[0].shape) > 4 * budget_) {
        request_.program = before.program;
        continue;
      }
      values_.push_back({name, plan->slots[plan->outputs[0].slot].dtype, plan->outputs[0].shape});
    }
  }

  Request Finish() {
    request_.Output({values_.back().name});
    for (int64_t more = Pick(0, 3); more > 0; --more) request_.Output({PickFrom(values_).name});
    return request_;
  }

 private:
  struct Known {
    Name name;
    DType dtype;
    Shape shape;
  };

  Known AddInput(DType dtype, const Shape& shape) {
    const Name name = request_.Resident(PickArray(dtype, shape, Style::kCoarse));
    return values_.emplace_back(Known{name, dtype, shape});
  }

  Known PickValue() { return OneIn(3) ? PickFrom(values_) : values_.back(); }

  // Something that broadcasts with x.
  Name Partner(const Known& x) {
    std::vector<Known> fitting = values_;
    std::erase_if(fitting, [&](const Known& y) {
      return y.dtype != x.dtype || !BroadcastShapes(x.shape, y.shape).ok();
    });
    if (OneIn(8))
      return request_.Op("fill", {request_.Plain(Scalar(kI64, Pick(0, 1)))},
                         {{"shape", x.shape}, DTypeAttribute(x.dtype)});
    if (OneIn(4)) return AddInput(x.dtype, PickBroadcastable(x.shape)).name;
    return PickFrom(fitting).name;
  }

  Name Summable(const Name& name, DType dtype) {
    if (!IsFloat(dtype)) return name;
    const Name eight = request_.Plain(Scalar(kI64, 8));
    const Name whole =
        request_.Op("cast", {request_.Op("mul", {name, eight})}, {DTypeAttribute(kI8)});
    return request_.Op("div", {request_.Op("cast", {whole}, {DTypeAttribute(dtype)}), eight});
  }

  Name ProposeView(const Known& x) {
    const Shape permutation = PickPermutation(static_cast<int>(x.shape.size()));
    Shape shape;
    switch (Pick(0, 4)) {
      case 0:
        return request_.Op("transpose", {x.name}, {{"perm", permutation}});
      case 1:
        return request_.Op("expand_dims", {x.name}, {{"axis", Pick(0, std::ssize(x.shape))}});
      case 2:
        for (int64_t size : x.shape) shape.push_back(size == 1 ? Pick(1, 3) : size);
        if (OneIn(3)) shape.insert(shape.begin(), 2);
        return request_.Op("broadcast_to", {x.name}, {{"shape", shape}});
      case 3:
        for (size_t axis = 0; axis < x.shape.size(); ++axis) shape.push_back(OneIn(3) ? 2 : 1);
        return request_.Op("tile", {x.name}, {{"multiples", shape}});
      default:
        for (int64_t axis : permutation) {
          if (shape.empty() || !OneIn(3)) shape.push_back(1);
          shape.back() *= x.shape[axis];
        }
        return request_.Op("reshape", {x.name}, {{"shape", OneIn(3) ? Squeeze(x.shape) : shape}});
    }
  }

  Name ProposeReduction(const Known& x) {
    Shape axes;
    for (int axis = 0; axis < x.shape.size(); ++axis) {
      if (OneIn(3)) axes.push_back(axis);
    }
    const std::string op = PickFrom({"sum", "mean", "max", "min"});
    return request_.Op(op, {Summable(x.name, x.dtype)}, {{"axes", axes}, {"keepdims", !OneIn(3)}});
  }

  Name ProposeOpaque(const Known& x) {
    Request& r = request_;
    if (OneIn(2)) {
      return r.Op("matmul", {Summable(x.name, x.dtype), Summable(Partner(x), x.dtype)},
                  {{OneIn(2) ? "transpose_a" : "transpose_b", true}});
    }
    if (x.shape.empty() || x.shape[0] == 0) return r.Op("argmax", {x.name});
    const Name indices = r.Given(Shaped(kI32, {3, 1}, {0, x.shape[0] - 1.0L, 0}));
    const Name rows = r.Op("gather_nd", {x.name, indices});
    return OneIn(2) ? rows : r.Op("scatter_nd_add", {x.name, indices, rows});
  }

  Name Propose(const Known& x) {
    Request& r = request_;
    switch (Pick(0, 12)) {
      case 0:
      case 1:
        return r.Op(PickFrom({"neg", "abs", "square", "relu", "tanh", "sigmoid", "exp", "relu6"}),
                    {x.name});
      case 2:
      case 3:
      case 4:
        return r.Op(PickFrom({"add", "sub", "mul", "maximum", "div_no_nan", "squared_difference"}),
                    {x.name, Partner(x)});
      case 5:
        return r.Op("where", {r.Op("less", {x.name, Partner(x)}), Partner(x), x.name});
      case 6:
        return OneIn(2) ? r.Op("add_n", {Partner(x), x.name, Partner(x)})
                        : r.Op("cast", {x.name}, {DTypeAttribute(PickFrom(dtypes_))});
      case 7:
        return ProposeReduction(x);
      case 8:
        return ProposeOpaque(x);
      case 9:
        return r.Op(PickFrom({"assign", "assign_add"}), {PickFrom(r.inputs).name, x.name});
      default:
        return ProposeView(x);
    }
  }

  const std::vector<DType> dtypes_;
  const int64_t budget_;
  const Shape shape_;
  Request request_;
  std::vector<Known> values_;
};

void VerifyPassesChangeNothing(const Request& request) {
  const Outcome plain = Execute(request, {.optimize = false});
  for (const RunOptions& options :
       {RunOptions(), {.before_guard_page = true, .in_place = true}, {.share_inputs = true}}) {
    const Outcome fused = Execute(request, options);
    if (fused == plain) continue;
    std::ostringstream problem;
    problem << "with in_place=" << options.in_place << " and share_inputs=" << options.share_inputs
            << " the passes give" << fused << "\nin place of" << plain;
    Verify(problem.str(), request);
  }
}

void CheckRandomProgram(int64_t budget, int most_nodes) {
  const DType dtype = PickFrom({kF32, kF32, kF64, kF16, kBF16, kI32, kI8});
  RandomProgram program({dtype, dtype, OneIn(2) ? dtype : PickFrom(kAllDTypes)}, budget);
  program.Grow(static_cast<int>(Pick(1, most_nodes)));
  VerifyPassesChangeNothing(program.Finish());
}

TEST(RandomPrograms, Short) {
  CheckProperty(500, [] { CheckRandomProgram(200, 14); });
}

TEST(RandomPrograms, Long) {
  CheckProperty(25, [] { CheckRandomProgram(100, 120); });
}

TEST(RandomPrograms, Large) {
  CheckProperty(25, [] { CheckRandomProgram(30'000, 14); });
}

// With one shape throughout, the only sums are add_n's, whose order is fixed.
TEST(RandomPrograms, WithGradients) {
  CheckProperty(100, [] {
    const DType dtype = PickFrom(kFloatDTypes);
    const Shape shape = PickShape(kSmallBudget);
    Request r;
    const Names xs = {r.Given(PickArray(dtype, shape, Style::kSmooth)),
                      r.Given(PickArray(dtype, shape, Style::kSmooth))};
    Names values = xs;
    for (int64_t i = Pick(1, 40); i > 0; --i) {
      const Name x = values.back();
      if (OneIn(15)) {
        values.push_back(r.Op("add", {x, r.Grad(x, {PickFrom(xs)}, PickFrom(values))[0]}));
      } else if (OneIn(3)) {
        values.push_back(r.Op(PickFrom({"tanh", "sigmoid", "abs", "relu6", "square"}), {x}));
      } else {
        values.push_back(
            r.Op(PickFrom({"add", "sub", "mul", "div", "minimum"}), {x, PickFrom(values)}));
      }
    }
    VerifyPassesChangeNothing(r.Output({values.back()}).Output(r.Grad(values.back(), xs)));
  });
}

}  // namespace
}  // namespace fanfold::kernels::test
