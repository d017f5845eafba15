// Each way that a program can be wrong, and the message that it gets.

#include <gmock/gmock.h>

#include "base/status.h"
#include "kernels/ops/op.h"
#include "tests/kernels/support/property.h"

namespace fanfold::kernels::test {
namespace {

// Nodes over a fixed set of inputs: x and w are float32[2,3], and w is resident.
Request WithInputs(std::vector<Node> nodes) {
  Request r{{std::move(nodes)}};
  const auto add = [&](const char* name, const Array& array,
                       Input::Kind kind = Input::Kind::kTensor) {
    r.inputs.push_back(
        {name, Encode(array), kind, kind == Input::Kind::kResident ? "weights" : ""});
  };
  add("x", Full(kF32, {2, 3}, 1));
  add("row", Full(kF32, {4}, 1));
  add("wide", Full(kF64, {2, 3}, 1));
  add("ints", List(kI64, {2, 3}));
  add("negative", List(kI64, {-1}));
  add("flags", Full(kBool, {3}, 1));
  add("empty", Full(kF32, {2, 0}, 1));
  add("w", Full(kF32, {2, 3}, 1), Input::Kind::kResident);
  add("alias", Full(kF32, {2, 3}, 1), Input::Kind::kResident);
  return r;
}

struct Mistake {
  std::string op;
  Names operands;
  Attributes attributes;
  std::string message;
};

void ExpectRefused(const std::vector<Mistake>& mistakes) {
  for (const auto& [op, operands, attributes, message] : mistakes) {
    EXPECT_EQ(StatusOf(WithInputs({{op, {operands.begin(), operands.end()}, {"y"}, attributes}})),
              base::Cat("INVALID_ARGUMENT: node \"y\" (", op, "): ", message));
  }
}

Attribute Text(const char* name, const char* value) { return {name, std::string(value)}; }

TEST(Errors, InStructure) {
  const auto status = [](std::vector<Node> nodes) {
    return StatusOf(WithInputs(std::move(nodes)));
  };
  EXPECT_EQ(status({{"neg", {"b"}, {"a"}}, {"add", {"x", "a"}, {"b"}}}),
            R"(INVALID_ARGUMENT: node "b" (add): is part of a cycle, through node "a" (neg))");
  EXPECT_THAT(status({{"neg", {"a"}, {"a"}}}), testing::HasSubstr("is part of a cycle"));
  EXPECT_EQ(status({{"frob\n", {"x"}, {"a"}}}),
            R"(INVALID_ARGUMENT: node "a": unknown op "frob\n"; `fanfold info` lists the ops)");
  EXPECT_EQ(status({{"neg", {"x"}, {"row"}}}),
            R"(INVALID_ARGUMENT: node "row" (neg): "row" is defined twice)");
  EXPECT_EQ(status({{"neg", {"x"}, {}}}),
            "INVALID_ARGUMENT: node 0 (neg): has 1 result(s), but names 0");
  EXPECT_THAT(status({{"neg", {"x"}, {""}}}), testing::EndsWith("a value has no name"));
  EXPECT_THAT(StatusOf(WithInputs({}).Output({"lost"})),
              testing::StartsWith(R"(INVALID_ARGUMENT: outputs: "lost" is missing)"));
  EXPECT_THAT(status({{"assign", {"w", "x"}, {"a"}}, {"assign_add", {"alias", "x"}, {"b"}}}),
              testing::EndsWith(R"("b" (assign_add): resident tensor "weights" is updated twice)"));
  ExpectRefused({
      {"neg",
       {"lost"},
       {},
       R"("lost" is missing: it is neither a given input nor a node's output)"},
      {"add", {"x"}, {}, "takes the operands (x, y), but was given 1"},
      {"add_n", {}, {}, "takes the operands (x...), but was given 0"},
      {"grad",
       {"x", ""},
       {},
       "takes the inputs (y, upstream, x...), and names one output for each x"},
  });
}

TEST(Errors, InDTypes) {
  ExpectRefused({
      {"add", {"x", "wide"}, {}, "operands have different dtypes, float32 and float64; cast one"},
      {"add", {"flags", "flags"}, {}, "needs numbers, not bool"},
      {"exp", {"ints"}, {}, "needs a float dtype, not int64"},
      {"all", {"x"}, {}, "needs bool, not float32"},
      {"where", {"x", "x", "x"}, {}, "condition must be bool, not float32"},
      {"gather_nd", {"x", "row"}, {}, "indices must be integers, not float32"},
      {"grad", {"x", "wide", "x"}, {}, "upstream is float64 but the value is float32"},
      {"cast",
       {"x"},
       {Text("dtype", "half")},
       R"(unknown dtype "half"; the dtypes are float32, float64, float16, bfloat16, int8, uint8, )"
       "int32, int64, bool"},
  });
}

TEST(Errors, InShapes) {
  ExpectRefused({
      {"add", {"x", "row"}, {}, "shapes [2,3] and [4] do not broadcast"},
      {"greater", {"x", "row"}, {}, "shapes [2,3] and [4] do not broadcast"},
      {"add_n", {"x", "x", "row"}, {}, "shapes [2,3] and [4] do not broadcast"},
      {"grad",
       {"x", "row", "x"},
       {},
       "upstream of shape [4] does not broadcast to the value's shape [2,3]"},
      {"sum_to",
       {"x"},
       {{"shape", Shape{2}}},
       "cannot sum shape [2,3] to [2], which does not broadcast to it"},
      {"reshape", {"x"}, {{"shape", Shape{4, -1}}}, "cannot reshape [2,3] to [4,-1]"},
      {"reshape", {"empty"}, {{"shape", Shape{0, -1}}}, "cannot reshape [2,0] to [0,-1]"},
      {"reshape",
       {"x"},
       {{"shape", Shape{-1, -1}}},
       "shape [-1,-1] has a negative size, other than one -1"},
      {"reshape", {"x"}, {{"shape", Shape(65, 1)}}, "rank 65 is over the limit of 64"},
      {"reshape",
       {"x", "row"},
       {},
       "its last operand stands for shape, so it must be a list of integers that is known at "
       "compile time"},
      {"broadcast_args", {"ints", "negative"}, {}, "shape [-1] has a negative size"},
      {"sum", {"x"}, {{"axes", Shape{-3}}}, "axis -3 is out of range for shape [2,3]"},
      {"sum", {"x"}, {{"axes", Shape{1, -1}}}, "axes [1,-1] name axis 1 twice"},
      {"transpose",
       {"x"},
       {{"perm", Shape{0, 0}}},
       "perm [0,0] does not name each axis of shape [2,3] once"},
      {"tile",
       {"x"},
       {{"multiples", Shape{2}}},
       "multiples [2] must hold a count, not negative, for each axis of shape [2,3]"},
      {"fill", {"x"}, {{"shape", Shape{2}}}, "value must be a scalar, not of shape [2,3]"},
      {"matmul",
       {"x", "x"},
       {},
       "cannot multiply shapes [2,3] and [2,3]: the inner sizes are 3 and 2"},
      {"matmul",
       {"x", "row"},
       {},
       "cannot multiply shapes [2,3] and [4]: each needs at least 2 axes"},
      {"argmax", {"empty"}, {}, "axis 1 of shape [2,0] is empty"},
      {"gather_nd",
       {"row", "ints"},
       {},
       "indices of shape [2] must end in an axis of at most 1 coordinates, to index shape [4]"},
      {"scatter_nd_add",
       {"x", "negative", "row"},
       {},
       "updates of shape [4] do not fit the shape [3] that the indices select"},
      {"segment_sum",
       {"row", "ints"},
       {{"num_segments", 4.0}},
       "ids of shape [2] must match the first axes of shape [4]"},
      {"segment_sum",
       {"x", "ints"},
       {{"num_segments", -1.0}},
       "num_segments must not be negative, but is -1"},
      {"one_hot", {"ints"}, {{"depth", -1.0}}, "depth must not be negative, but is -1"},
  });
}

TEST(Errors, InAttributes) {
  ExpectRefused({
      {"sum", {"x"}, {{"dim", 0.0}}, R"(unknown attribute "dim"; it takes axes, keepdims)"},
      {"neg", {"x"}, {{"axis", 0.0}}, R"(unknown attribute "axis"; it takes none)"},
      {"sum", {"x"}, {{"keepdims", true}, {"keepdims", true}}, "attribute keepdims is given twice"},
      {"reshape",
       {"x", "ints"},
       {{"shape", Shape{6}}},
       "shape is given both as an attribute and as an operand; a list is one value, such as 3,2"},
      {"reshape", {"x"}, {}, "attribute shape is required"},
      {"cast", {"x"}, {}, "attribute dtype is required"},
      {"sum", {"x"}, {{"axes", 0.5}}, "attribute axes must be a list of integers"},
      {"sum", {"x"}, {{"keepdims", int64_t{2}}}, "attribute keepdims must be true or false"},
      {"argmax", {"x"}, {{"axis", Shape{0, 1}}}, "attribute axis must be an integer"},
      {"cast", {"x"}, {{"dtype", 1.0}}, "attribute dtype must be text"},
      {"add",
       {"x", "x"},
       {Text("activation", "gelu")},
       R"(unknown activation "gelu"; use none, relu, relu6, relu_n1_to_1 or tanh)"},
  });
}

TEST(Errors, InUpdates) {
  ExpectRefused({
      {"assign",
       {"x", "x"},
       {},
       "can update only a resident tensor, given directly as an input, which w is not"},
      {"assign",
       {"w", "row"},
       {},
       R"(a value of shape [4] does not fit "weights", of shape [2,3])"},
      {"apply_sgd", {"w", "row"}, {}, "g has shape [4] but w has shape [2,3]"},
      {"apply_sgd", {"w", "x"}, {Text("lr", "fast")}, "attribute lr must be a number"},
      {"apply_sgd", {"w", "x"}, {{"lr", -0.5}}, "lr must be finite and not negative, not -0.5"},
      {"apply_sgd",
       {"w", "x"},
       {{"lr", std::nan("")}},
       "lr must be finite and not negative, not nan"},
      {"apply_sgd",
       {"w", "x"},
       {{"momentum", 0.9}},
       "momentum must be 0 without the operand v, not 0.9"},
      {"apply_sgd", {"w", "x"}, {{"nesterov", true}}, "nesterov needs the operand v"},
      {"apply_adam", {"w", "x", "x", "x", "ints"}, {}, "step must be one int64, not int64[2]"},
      {"apply_adam",
       {"w", "x", "x", "x", "negative"},
       {Text("convention", "jax")},
       R"(unknown convention "jax"; use pytorch or tensorflow)"},
  });
}

Attribute::Value PickAttributeValue(std::string_view name) {
  const auto integer = [] {
    return OneIn(8) ? PickFrom<int64_t>({INT64_MIN, INT64_MAX, int64_t{1} << 40, 1 << 28})
                    : Pick(-2, 4);
  };
  if (name == "dtype") return std::string(DTypeName(PickFrom(kAllDTypes)));
  if (name == "activation" || name == "convention")
    return std::string(PickFrom({"tanh", "pytorch"}));
  if (name == "approximate") return std::string("tanh");
  if (OneIn(2)) return integer();
  Shape list(Pick(0, 3));
  std::ranges::generate(list, integer);
  return list;
}

TEST(Errors, AnyNodeGivesAResultOrAStatusThatNamesIt) {
  CheckProperty(4000, [] {
    const Op& op = AllOps()[Pick(0, std::ssize(AllOps()) - 1)];
    const DType dtype = PickFrom(kAllDTypes);
    Request r;
    Names operands;
    for (int64_t i = op.operands.size() + (OneIn(6) ? Pick(-1, 1) : 0); i > 0; --i) {
      Shape shape(Pick(0, 3));
      for (int64_t& size : shape) size = Pick(OneIn(4) ? 0 : 1, 2);
      const bool plain = OneIn(6);
      const DType own = plain ? PickFrom({kF64, kI64, kBool}) : (OneIn(4) ? kI64 : dtype);
      const Array x = PickArray(own, shape, OneIn(4) ? Style::kWild : Style::kCoarse);
      operands.push_back(plain ? r.Plain(x) : r.Resident(x));
    }
    Attributes attributes;
    for (std::string_view name : op.attributes) {
      if (!OneIn(3)) attributes.push_back({std::string(name), PickAttributeValue(name)});
    }
    const Names results = r.OpWithResults(op.results > 0 ? op.results : Pick(1, 2),
                                          std::string(op.name), operands, attributes);
    r.Output({r.Op("shape", {results[0]})});
    if (!operands.empty()) r.Output({r.Op("shape", {r.Grad(results[0], operands)[0]})});
    absl::StatusOr<Outcome> outcome = TryRun(r);
    const auto small = [](Number size) { return size < 100; };
    if (outcome.ok() && std::ranges::all_of((*outcome)[0].values, small))
      outcome = TryRun(r.Output(results));
    const std::string status =
        outcome.status().ToString(absl::StatusToStringMode::kWithNoExtraData);
    Verify(outcome.ok() || status.starts_with("INVALID_ARGUMENT: node \"n0\"") ? "" : status, r);
  });
}

}  // namespace
}  // namespace fanfold::kernels::test
