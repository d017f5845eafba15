#include "base/status.h"

#include <gtest/gtest.h>

namespace fanfold::base {
namespace {

TEST(Annotate, KeepsTheCode) {
  EXPECT_EQ(Annotate(absl::NotFoundError("gone"), "w"), absl::NotFoundError("w: gone"));
  EXPECT_EQ(Annotate(absl::OkStatus(), "w"), absl::OkStatus());
}

TEST(Quote, EscapesControlsAndKeepsOtherScripts) {
  EXPECT_EQ(Quote("a\n\"\x1b[0m"), R"("a\n\"\033[0m")");
  EXPECT_EQ(Quote("größe"), "\"größe\"");
}

TEST(Quote, ShortensBetweenCharacters) {
  const std::string start(199, 'a');
  EXPECT_EQ(Quote(start + "€ and more"), "\"" + start + "...\"");
}

}  // namespace
}  // namespace fanfold::base
