#include "base/copy.h"

#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <vector>

namespace fanfold::base {
namespace {

TEST(CopyPiece, WritesExactlyItsBytesAtAnyAlignment) {
  std::mt19937 random(1);
  std::vector<std::byte> source(20'000);
  for (std::byte& byte : source) byte = static_cast<std::byte>(random());
  for (int trial = 0; trial < 500; ++trial) {
    const auto piece = std::span(source).subspan(random() % 64, random() % 10'000);
    const size_t offset = random() % 128;
    std::vector<std::byte> actual(source.size()), expected(source.size());
    CopyPiece(piece, &actual[offset], trial % 2 == 0 ? piece.size() : size_t{1} << 30);
    std::memcpy(&expected[offset], piece.data(), piece.size());
    ASSERT_TRUE(actual == expected) << piece.size() << " bytes at " << offset;
  }
}

}  // namespace
}  // namespace fanfold::base
