// Views of temporaries stay valid, and a view goes wherever a std::span does.

#include <algorithm>
#include <functional>
#include <numeric>

#include "tests/client/cpp/helpers.h"

namespace fanfold::test {
namespace {

// The elements are 1, 2, 3, 4 for as long as they have an owner, and -1 afterwards. So a view that
// dangles gives wrong values in any build.
class Temporaries : public ::testing::Test {
 protected:
  Tensor MakeTensor() {
    std::iota(elements_.begin(), elements_.end(), 1);
    const std::shared_ptr<void> owner(elements_.data(), [this](void*) { elements_.fill(-1); });
    return Tensor::Wrap(DType::kFloat32, {4}, elements_.data(), owner);
  }
  Result MakeResult() { return {.outputs = {MakeTensor()}, .names = {"y"}}; }

  std::array<float, 4> elements_ = {};
};

// A macro, since a function's argument would keep the temporaries alive.
#define EXPECT_LOOP_GIVES(range, ...)            \
  {                                              \
    std::vector<double> seen;                    \
    for (const auto each : (range)) {            \
      seen.push_back(static_cast<double>(each)); \
    }                                            \
    EXPECT_THAT(seen, ElementsAre(__VA_ARGS__)); \
  }

TEST_F(Temporaries, KeepTheirElementsThroughALoop) {
  EXPECT_LOOP_GIVES(MakeTensor().values<float>(), 1, 2, 3, 4);
  EXPECT_LOOP_GIVES(MakeResult()[0].values<const float>(), 1, 2, 3, 4);
  EXPECT_LOOP_GIVES(MakeResult()["y"].values<float>(), 1, 2, 3, 4);
  EXPECT_LOOP_GIVES(MakeResult().outputs[0].values<float>(), 1, 2, 3, 4);
  EXPECT_LOOP_GIVES(MakeTensor().Slice(1, 3).Reshape({2, 1}).values<float>(), 2, 3);
  EXPECT_LOOP_GIVES(MakeTensor().values<float>().subspan(1).first(2).last(1), 3);
  EXPECT_LOOP_GIVES(MakeTensor().values<float>().subspan<1>().first<2>().last<1>(), 3);
  EXPECT_LOOP_GIVES(MakeTensor().bytes().first(4), 0, 0, 0x80, 0x3F);
  EXPECT_EQ(elements_[0], -1);
}

TEST_F(Temporaries, KeepTheirElementsInAVariable) {
  {
    const auto values = MakeTensor().values<float>();
    EXPECT_EQ(values[3], 4);
  }
  {
    const Tensor& y = MakeResult()[0];
    ASSERT_EQ(elements_[0], 1);
    EXPECT_THAT(y.shape(), ElementsAre(4));
  }
  auto& y = MakeResult()["y"];
  ASSERT_EQ(elements_[0], 1);
  EXPECT_EQ(y.owner().get(), elements_.data());
}

TEST_F(Temporaries, KeepTheirShapesAndNames) {
  EXPECT_LOOP_GIVES(MakeTensor().Reshape({2, 2}).shape(), 2, 2);
  EXPECT_LOOP_GIVES(MakeResult()[0].shape(), 4);
  EXPECT_LOOP_GIVES(MakeResult().outputs[0].shape(), 4);
  Program program;
  const std::string_view name = program.Input("a name too long to lie within its string").name();
  program.Input("another name, which takes the freed bytes");
  EXPECT_EQ(name, "a name too long to lie within its string");
}

TEST_F(Temporaries, KeepTheirShapesWhileOthersAreMade) {
  const Tensor held = Tensor::Empty(DType::kInt8, {5, 0});
  const Shape& dropped = Tensor::Empty(DType::kInt8, {7, 0}).shape();
  for (int64_t size = 1; size <= 16384; ++size) Tensor::Empty(DType::kInt8, {0, size});
  EXPECT_THAT(dropped, ElementsAre(7, 0));
  for (int64_t size = 1; size <= 40000; ++size) Tensor::Empty(DType::kInt8, {0, 0, size});
  EXPECT_THAT(held.shape(), ElementsAre(5, 0));
}

TEST_F(Temporaries, LeaveAccessorsUsableAsPlainMembers) {
  const Tensor x = Ramp(3);
  EXPECT_THAT(std::invoke(&Tensor::shape, x), ElementsAre(3));
  EXPECT_EQ(std::invoke(&Tensor::owner, &x), x.owner());
  EXPECT_EQ(std::invoke(&Tensor::size, &MakeResult()[0]), 4);
  EXPECT_EQ(*std::ranges::max_element(MakeResult()[0].shape()), 4);
  Client client(CommonServer().tcp());
  EXPECT_EQ(std::invoke(&Future::error, client.Submit("neg", {1})), nullptr);
}

TEST_F(Temporaries, OfCallsGiveRightValues) {
  Client client(CommonServer().tcp());
  EXPECT_LOOP_GIVES(client.Run("add", {Ramp(4), 1})[0].values<float>(), 1, 2, 3, 4);
  EXPECT_LOOP_GIVES(client.Submit("add", {Ramp(4), 1}).Get()[0].values<float>(), 1, 2, 3, 4);
  const Error* first = client.Submit("no_first_op", {1}).error();
  const Error* second = client.Submit("no_second_op", {1}).error();
  EXPECT_EQ(client.Submit("neg", {1}).error(), nullptr);
  EXPECT_THAT(first->what(), testing::HasSubstr("no_first_op"));
  EXPECT_THAT(second->what(), testing::HasSubstr("no_second_op"));
}

template <typename T>
size_t SizeOfSpan(std::span<T> span) {
  return span.size();
}

TEST(View, ServesAsASpan) {
  const Tensor x = Ramp(4, 1);
  std::vector<float> other = {7};
  const std::span<float> same = x.values<float>();
  const std::span<const float> constant = x.values<float>();
  const std::span deduced = x.values<float>();
  EXPECT_EQ(same.data(), constant.data());
  EXPECT_EQ(SizeOfSpan(x.values<float>()), deduced.size());
  EXPECT_EQ(std::as_bytes(x.values<float>()).size(), 16);
  EXPECT_EQ(*std::ranges::max_element(x.values<float>()), 4);
  EXPECT_EQ((other.empty() ? same : x.values<float>()).size(), 4);
  EXPECT_EQ(std::invoke(&Tensor::bytes, x).size(), 16);
  const std::span<float, 2> fixed = x.values<float>().last<2>();
  EXPECT_EQ(fixed[0], 3);

  auto view = x.values<float>();
  view = view.subspan(1);
  EXPECT_THAT(view, ElementsAre(2, 3, 4));
  view = same;
  EXPECT_EQ(view.size(), 4);
  view = other;
  EXPECT_EQ(view[0], 7);
  view = {other.data(), 1};
  view = {};
  EXPECT_TRUE(view.empty());
}

}  // namespace
}  // namespace fanfold::test
