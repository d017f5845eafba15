// What the client's tests share.

#ifndef FANFOLD_TESTS_CLIENT_CPP_HELPERS_H_
#define FANFOLD_TESTS_CLIENT_CPP_HELPERS_H_

#include <fanfold/client.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>
#include <vector>

#include "tests/support/server_process.h"

// The statement throws an Error with this code and this text in its message.
#define EXPECT_FAILS(statement, error_code, text)                                            \
  EXPECT_THAT([&] { statement; },                                                            \
              ::testing::Throws<::fanfold::Error>(::testing::AllOf(                          \
                  ::testing::Property(&::fanfold::Error::code, ::fanfold::Code::error_code), \
                  ::testing::Property(&::fanfold::Error::what, ::testing::HasSubstr(text)))))

namespace fanfold::test {

using std::chrono::milliseconds;
using std::chrono::seconds;
using ::testing::ElementsAre;

// Elements of a float32 tensor that takes several chunks, the last of them short.
inline constexpr int64_t kLarge = 700'001;

// For tests that neither stop nor measure their server.
inline ServerProcess& CommonServer() {
  static ServerProcess server;
  return server;
}

inline ServerProcess& ServerWithoutLanes() {
  static ServerProcess server({"--lanes=off"});
  return server;
}

// Runs a test over each transport, in a namespace of its own. "tcp" has lanes, and "chunks" is TCP
// without them.
class EachTransport : public ::testing::TestWithParam<std::string> {
 protected:
  static const std::string& TargetOf(const ServerProcess& server) {
    return GetParam() == "unix" ? server.unix_socket() : server.tcp();
  }

  // The common server that suits the transport, and the flags that make another like it.
  static ServerProcess& SharedServer() {
    return GetParam() == "chunks" ? ServerWithoutLanes() : CommonServer();
  }
  static std::vector<std::string> Flags() {
    return {GetParam() == "chunks" ? "--lanes=off" : "--lanes=on"};
  }

  static ClientOptions OwnNamespace() {
    static int count = 0;
    return {.name_space = std::to_string(++count)};
  }

  Client client_{TargetOf(SharedServer()), OwnNamespace()};
};

#define FANFOLD_OVER(suite, ...)                                    \
  typedef EachTransport suite;                                      \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values(__VA_ARGS__), \
                           [](const auto& test) { return test.param; })

#define FANFOLD_OVER_EACH_TRANSPORT(suite) FANFOLD_OVER(suite, "tcp", "unix")

// For the tests of large tensors.
#define FANFOLD_OVER_EACH_PATH(suite) FANFOLD_OVER(suite, "tcp", "chunks", "unix")

inline Tensor Floats(const Shape& shape, std::vector<float> values) {
  return {shape, std::move(values)};
}

// Sets a float32 tensor to first, first + step, ...
inline Tensor FillRamp(Tensor tensor, float first = 0, float step = 1) {
  float* values = tensor.values<float>().data();
  for (int64_t i = 0, size = tensor.size(); i < size; ++i) values[i] = first + step * i;
  return tensor;
}

inline Tensor Ramp(int64_t size, float first = 0, float step = 1) {
  return FillRamp(Tensor::Empty(DType::kFloat32, {size}), first, step);
}

inline ::testing::AssertionResult IsRamp(const Tensor& tensor, int64_t size, float first,
                                         float step = 1) {
  if (tensor.size() != size) return ::testing::AssertionFailure() << "size " << tensor.size();
  const float* values = tensor.values<float>().data();
  for (int64_t i = 0; i < size; ++i) {
    if (values[i] == first + step * i) continue;
    return ::testing::AssertionFailure() << "element " << i << " is " << values[i];
  }
  return ::testing::AssertionSuccess();
}

inline std::vector<double> Values(const Tensor& tensor) { return tensor.ToDoubles(); }

}  // namespace fanfold::test

#endif  // FANFOLD_TESTS_CLIENT_CPP_HELPERS_H_
