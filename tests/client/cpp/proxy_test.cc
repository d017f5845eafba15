// The choice of a proxy, which connects to nothing. tests/client/test_targets.py runs the rest of
// the same table through the tools.

#include "client/cpp/transport/proxy.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "client/cpp/transport/address.h"

namespace fanfold::internal {
namespace {

TEST(Proxy, FollowsTheTable) {
  const auto cases = nlohmann::json::parse(std::ifstream(FANFOLD_TARGET_CASES)).at("proxies");
  ASSERT_FALSE(cases.empty());
  for (const nlohmann::json& each : cases) {
    SCOPED_TRACE(each.dump());
    for (const char* name :
         {"grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"}) {
      unsetenv(name);
    }
    for (const auto& [name, value] : each.at("set").items()) {
      setenv(name.c_str(), value.get<std::string>().c_str(), 1);
    }
    const Proxy proxy = ProxyFor(ParseAddress(each.at("target")).host);
    const std::string url = each.at("proxy");
    EXPECT_EQ(proxy.url, url);
    EXPECT_THAT(proxy.note, testing::HasSubstr(each.value("note", url)));
    EXPECT_THAT(proxy.note, testing::Not(testing::HasSubstr("cret")));
  }
}

}  // namespace
}  // namespace fanfold::internal
