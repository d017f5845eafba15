#include "server/rounds/core/slice.h"

#include <gmock/gmock.h>

namespace fanfold::server {
namespace {

using testing::FieldsAre;
constexpr int64_t kMiB = 1 << 20;

TEST(SliceCursor, VisitsOnlyThisServersStripes) {
  // Stripes 0 to 3 are the first tensor's, and 4 and 5 the third's. Server 1 of 2 has the odd ones.
  SliceCursor cursor(base::StripesOf(std::vector<int64_t>{3 * kMiB + 8, 0, kMiB + 4}, 1, 2));
  EXPECT_THAT(cursor.Take(100), FieldsAre(0, kMiB, 100, 0, 0, false));
  EXPECT_THAT(cursor.Take(kMiB - 100), FieldsAre(0, kMiB + 100, kMiB - 100, 100, 0, true));
  EXPECT_THAT(cursor.Take(8), FieldsAre(0, 3 * kMiB, 8, kMiB, 1, true));
  EXPECT_THAT(cursor.Take(4), FieldsAre(2, kMiB, 4, 0, 2, true));
  EXPECT_TRUE(cursor.done());
}

TEST(SliceCursor, IsDoneAtOnceWithoutBytes) {
  EXPECT_TRUE(SliceCursor({NoStripes(), NoStripes()}).done());
}

}  // namespace

}  // namespace fanfold::server
