// A plan fed by a modelled link, whose rate is the least that its bandwidth, the window and the
// lanes allow.

#include "server/transport/lanes/link_plan.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace fanfold::server {
namespace {

constexpr int64_t Mebibytes(int64_t count) { return count << 20; }

struct Link {
  double Rate(const LinkPlan& plan) const {
    const double in_flight = std::min<double>(plan.window_bytes(), plan.lanes() * Mebibytes(2));
    return std::min({bytes_per_second, in_flight / seconds, plan.lanes() * 0.625e9});
  }

  // Measures until the plan stops growing, and returns how many offers that took.
  int Settle(LinkPlan& plan) const {
    int offers = 0;
    while (plan.Update(Rate(plan), std::chrono::duration<double>(seconds))) ++offers;
    return offers;
  }

  double bytes_per_second, seconds;
};

TEST(LinkPlan, FillsLongAndFastLinksInAFewSteps) {
  for (const Link link :
       {Link{62.5e6, 0.1}, Link{125e6, 0.25}, Link{1.25e9, 2e-3}, Link{3e9, 1e-4}}) {
    LinkPlan plan({.window_bytes = Mebibytes(1024), .threads = 8, .frame_bytes = Mebibytes(1)});
    EXPECT_LE(link.Settle(plan), 8);
    EXPECT_EQ(link.Rate(plan), link.bytes_per_second);
  }
}

TEST(LinkPlan, GivesAShortSlowLinkOneLane) {
  LinkPlan plan({.window_bytes = Mebibytes(1024), .threads = 8, .frame_bytes = Mebibytes(1)});
  EXPECT_EQ((Link{62.5e6, 2e-4}.Settle(plan)), 0);
  EXPECT_EQ(plan.lanes(), 1);
}

TEST(LinkPlan, StaysWithinItsMemoryAndItsThreads) {
  LinkPlan plan({.window_bytes = Mebibytes(5), .threads = 2, .frame_bytes = Mebibytes(1)});
  Link{1e10, 0.1}.Settle(plan);
  EXPECT_LE(plan.window_bytes(), Mebibytes(5));
  EXPECT_EQ(plan.lanes(), 4);

  LinkPlan fast({.window_bytes = Mebibytes(5), .threads = 2, .frame_bytes = Mebibytes(1)});
  Link{1e10, 1e-5}.Settle(fast);
  EXPECT_EQ(fast.lanes(), 2);
}

TEST(LinkPlan, PlansALongLinkFromItsRoundTripAlone) {
  LinkPlan plan({.window_bytes = Mebibytes(1024), .threads = 1, .frame_bytes = Mebibytes(1)});
  EXPECT_FALSE(plan.Update(0, std::chrono::microseconds(100)));
  EXPECT_TRUE(plan.Update(0, std::chrono::milliseconds(100)));
  EXPECT_EQ((Link{62.5e6, 0.1}.Settle(plan)), 0);
  EXPECT_EQ((Link{62.5e6, 0.1}.Rate(plan)), 62.5e6);
}

TEST(LinkPlan, HasSmallFramesOnlyWhereALinkIsLongAndSlow) {
  const auto frame_bytes = [](const Link& link) {
    LinkPlan plan({.window_bytes = Mebibytes(1024), .threads = 8, .frame_bytes = Mebibytes(1)});
    link.Settle(plan);
    return plan.frame_bytes();
  };
  EXPECT_EQ(frame_bytes({62.5e6, 0.1}), 32 << 10);
  EXPECT_EQ(frame_bytes({1.25e9, 0.01}), Mebibytes(1));
  EXPECT_EQ(frame_bytes({62.5e6, 4e-3}), 256 << 10);
  EXPECT_EQ(frame_bytes({3e8, 1e-4}), 512 << 10);
}

TEST(LinkPlan, KeepsItsSizeThroughAPause) {
  LinkPlan plan({.window_bytes = Mebibytes(1024), .threads = 1, .frame_bytes = Mebibytes(1)});
  const Link link{62.5e6, 0.1};
  link.Settle(plan);
  EXPECT_FALSE(plan.Update(0, std::chrono::milliseconds(100)));
  EXPECT_EQ(link.Rate(plan), link.bytes_per_second);
}

}  // namespace
}  // namespace fanfold::server
