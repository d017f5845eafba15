#include "base/units.h"

#include <gmock/gmock.h>

namespace fanfold::base {
namespace {

TEST(ParseBytes, ReadsSizesAsPeopleTypeThem) {
  const std::vector<std::pair<std::string, int64_t>> cases = {{"0", 0},
                                                              {"4096", 4096},
                                                              {"12B", 12},
                                                              {"1kB", 1000},
                                                              {"1KiB", 1024},
                                                              {"512 MB", 512'000'000},
                                                              {"1.5GiB", 3 << 29},
                                                              {" 2gi\n", 2LL << 30},
                                                              {"1TiB", 1LL << 40},
                                                              {"8.2MB", 8'200'000}};
  for (const auto& [text, bytes] : cases) EXPECT_EQ(ParseBytes(text).value_or(-1), bytes) << text;
}

TEST(ParseBytes, RefusesTheRest) {
  for (const char* text : {"", "GiB", "-1", "1e9", "1,5GiB", "1.2.3", "2GiBs", "inf", "9999999TiB"})
    EXPECT_THAT(ParseBytes(text).status().ToString(), testing::HasSubstr("is not a size")) << text;
  EXPECT_EQ(ParseBytes("2g").status().message(),
            "\"2g\" is ambiguous: end it in GiB (powers of 1024) or GB (powers of 1000)");
}

TEST(ParseDuration, NeedsAUnitExceptOnZero) {
  EXPECT_EQ(ParseDuration("0").value(), absl::ZeroDuration());
  EXPECT_EQ(ParseDuration(" 250us ").value(), absl::Microseconds(250));
  EXPECT_EQ(ParseDuration("1m30s").value(), absl::Seconds(90));
  EXPECT_EQ(ParseDuration("0.5s").value(), absl::Milliseconds(500));
  for (const char* text : {"", "30", "-1s", "inf", "5 seconds"})
    EXPECT_THAT(ParseDuration(text).status().ToString(), testing::HasSubstr("is not a duration"))
        << text;
}

TEST(FormatBytes, UsesTheLargestUnitThatFits) {
  EXPECT_EQ(FormatBytes(0), "0 B");
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(1024), "1 KiB");
  EXPECT_EQ(FormatBytes(3 << 29), "1.5 GiB");
  EXPECT_EQ(FormatBytes(INT64_MAX), "8 EiB");
}

}  // namespace
}  // namespace fanfold::base
