#include <gtest/gtest.h>

#include <random>

#include "base/compression/codec.h"
#include "base/compression/reduce.h"
#include "tests/support/compression_reference.h"

namespace fanfold::base {
namespace {

namespace reference = compression_reference;
using reference::Bytes;
using reference::Floats;

constexpr std::array kFloats = {DType::kFloat32, DType::kFloat64, DType::kFloat16,
                                DType::kBFloat16};
constexpr float kLargest = std::numeric_limits<float>::max();

std::span<const std::byte> BytesOf(const Floats& values) {
  return std::as_bytes(std::span(values));
}

// Each test runs for every format and instruction set.
class CompressionTest : public testing::TestWithParam<std::tuple<Compression, size_t>> {
 protected:
  // Around the ends of a block, a tile and a page.
  std::vector<int64_t> Counts() const {
    const int64_t page = PageElements(format_);
    return {0, 1, 63, 64, 65, 257, 1024, 1031, page, page + 1};
  }

  // Stretches of one magnitude each, with many ties, and now and then a value at an edge.
  Floats Awkward(int64_t count, bool finite = false) {
    constexpr std::array kEdges = {0.0F,     -0.0F,     kLargest, -kLargest, 0x1p-149F, 0x1p-126F,
                                   65504.0F, -65520.0F, 0x1p-25F, NAN,       INFINITY,  -INFINITY};
    Floats values(count);
    int exponent = 0;
    bool ties = false;
    for (int64_t i = 0; i < count; ++i) {
      if (i % 256 == 0) {
        exponent = Below(2) == 0 ? Below(40) - 28 : Below(274) - 155;
        ties = Below(3) == 0;
      }
      // With a peak of 127 * 7, the scales of both quantized formats are whole.
      const float tie = i % 64 == 0 ? 889
                                    : (format_ == Compression::kInt8 ? 3.5F : 63.5F) *
                                          static_cast<float>(Below(29) - 14);
      values[i] = std::ldexp(ties ? tie / 4 : normal_(random_), exponent);
      if (Below(700) == 0) values[i] = kEdges[Below(kEdges.size() - (finite ? 3 : 0))];
    }
    return values;
  }

  // A fraction of each value, or far more than a quantum of it, or 0.
  Floats RemainderFor(const Floats& x) {
    Floats remainder(x.size());
    for (size_t i = 0; i < x.size(); ++i) {
      if (std::isfinite(x[i]) && Below(4) != 0)
        remainder[i] = std::ldexp(x[i], -4 - Below(12)) * normal_(random_);
    }
    return remainder;
  }

  Bytes RandomBytes(int64_t size) {
    Bytes bytes(size);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random_());
    return bytes;
  }

  // Both sides are at odd addresses, and the output starts out as noise.
  Bytes Encoded(DType dtype, Bytes elements, Feedback feedback = {}) {
    const int64_t count = std::ssize(elements) / ElementBytes(dtype);
    elements.emplace(elements.begin());
    Bytes encoded = RandomBytes(1 + EncodedBytes(format_, count));
    Encode(format_, dtype, elements.data() + 1, count, encoded.data() + 1, feedback, loops_);
    return {encoded.begin() + 1, encoded.end()};
  }

  Floats RoundTrip(const Floats& x, Feedback feedback = {}) {
    Bytes encoded(EncodedBytes(format_, std::ssize(x)));
    Floats values(x.size());
    Encode(format_, DType::kFloat32, BytesOf(x).data(), std::ssize(x), encoded.data(), feedback,
           loops_);
    Decode(format_, encoded.data(), std::ssize(x), DType::kFloat32,
           reinterpret_cast<std::byte*>(values.data()), loops_);
    return values;
  }

  int Below(size_t count) { return static_cast<int>(random_() % count); }

  const Compression format_ = std::get<0>(GetParam());
  const TileLoops& loops_ = SupportedTileLoops()[std::get<1>(GetParam())];
  std::mt19937 random_{1};
  std::normal_distribution<float> normal_;
};

TEST_P(CompressionTest, EncodesEveryDTypeAsTheReferenceDoes) {
  for (const DType dtype : kFloats) {
    for (const int64_t count : Counts()) {
      // Random float64 bits are mostly outside float32's range.
      for (const Bytes& elements : {reference::Elements(dtype, Awkward(count)),
                                    RandomBytes(count % 2000 * ElementBytes(dtype))}) {
        ASSERT_TRUE(Encoded(dtype, elements) ==
                    reference::Encode(format_, reference::AsFloats(dtype, elements)))
            << DTypeName(dtype) << " " << count;
      }
    }
  }
}

TEST_P(CompressionTest, TheNextRemainderIsTheSameWhereverItIsWritten) {
  for (const int64_t count : Counts()) {
    const DType dtype = count > 2000 ? DType::kFloat32 : kFloats[Below(kFloats.size())];
    const Bytes elements = reference::Elements(dtype, Awkward(count));
    const Floats x = reference::AsFloats(dtype, elements), r = RemainderFor(x);
    const Bytes expected = reference::Encode(format_, x, r);
    Floats apart(count, 1), in_place = r, first(count, 1);
    ASSERT_TRUE(Encoded(dtype, elements, {r.data()}) == expected) << count;
    ASSERT_TRUE(Encoded(dtype, elements, {r.data(), apart.data()}) == expected);
    ASSERT_TRUE(Encoded(dtype, elements, {in_place.data(), in_place.data()}) == expected);
    Encoded(dtype, elements, {nullptr, first.data()});
    ASSERT_TRUE(apart == reference::NextRemainder(format_, x, r) && in_place == apart) << count;
    ASSERT_TRUE(first == reference::NextRemainder(format_, x, {})) << count;
  }
}

TEST_P(CompressionTest, ZerosWithARemainderEncodeAsTheReferenceDoes) {
  const Floats x = {-0.0F, -0.0F, -0.0F, 0, 0, 0}, r = {1, -1, 0, 1, -1, -0.0F};
  EXPECT_TRUE(Encoded(DType::kFloat32, reference::Elements(DType::kFloat32, x), {r.data()}) ==
              reference::Encode(format_, x, r));
}

TEST_P(CompressionTest, DecodesAnyBytesToEveryDTypeAsTheReferenceDoes) {
  for (const int64_t count : Counts()) {
    const Bytes encoded = RandomBytes(EncodedBytes(format_, count));
    const Floats values = reference::Decode(format_, encoded, count);
    for (const DType dtype : kFloats) {
      for (const int offset : {0, 1}) {
        Bytes decoded(offset + count * ElementBytes(dtype));
        Decode(format_, encoded.data(), count, dtype, decoded.data() + offset, loops_);
        ASSERT_TRUE(reference::SameElements(dtype, std::span(decoded).subspan(offset),
                                            reference::Elements(dtype, values)))
            << DTypeName(dtype) << " " << count;
      }
    }
  }
}

TEST_P(CompressionTest, RunsOfPagesGiveTheBytesOfTheWholeTensor) {
  const int64_t page = PageElements(format_), count = 2 * page + 100;
  const Floats x = Awkward(count);
  Bytes pieces(EncodedBytes(format_, count));
  Encode(format_, DType::kFloat32, &BytesOf(x)[4 * page], count - page, &pieces[kPageBytes], {},
         loops_);
  Encode(format_, DType::kFloat32, BytesOf(x).data(), page, pieces.data(), {}, loops_);
  EXPECT_TRUE(pieces == reference::Encode(format_, x));
  EXPECT_EQ(PaddedElements(format_, 2 * kPageBytes), 2 * page);
  EXPECT_EQ(PaddedElements(format_, EncodedBytes(format_, page + 256)), page + 256);
}

TEST_P(CompressionTest, AddsDifferencesInThePrecisionOfTheWeight) {
  const int64_t count = PageElements(format_) + 70;
  const Floats x = Awkward(count);
  const Bytes encoded = reference::Encode(format_, RemainderFor(x));
  const Floats differences = reference::Decode(format_, encoded, count);
  for (const DType dtype : kFloats) {
    Bytes weights = reference::Elements(dtype, x), sums(weights.size()), expected;
    for (int64_t i = 0; i < count; ++i) {
      const double weight = reference::ElementAt(dtype, weights, i);
      const float single = static_cast<float>(weight) + differences[i];
      reference::AppendAs(dtype, dtype == DType::kFloat64 ? weight + differences[i] : single,
                          expected);
    }
    AddDifferences(format_, encoded.data(), count, dtype, weights.data(), sums.data(), loops_);
    AddDifferences(format_, encoded.data(), count, dtype, weights.data(), weights.data(), loops_);
    EXPECT_TRUE(reference::SameElements(dtype, sums, expected) && weights == sums)
        << DTypeName(dtype);
  }
}

TEST_P(CompressionTest, SumsInOrderInFloat64AndFindsExtremes) {
  const int64_t count = PageElements(format_) + 70;
  std::vector<Bytes> parts;
  std::vector<EncodedTerm> terms;
  std::vector<double> sums(count);
  Floats largest(count, -INFINITY), smallest(count, INFINITY);
  for (const double weight : {0.3, 1.0, 7.0}) {
    parts.push_back(reference::Encode(format_, Awkward(count)));
    terms.push_back({parts.back().data(), weight});
    const Floats values = reference::Decode(format_, parts.back(), count);
    for (int64_t i = 0; i < count; ++i) {
      sums[i] += weight * values[i];
      if (values[i] >= largest[i] || std::isnan(values[i])) largest[i] = values[i];
      if (values[i] <= smallest[i] || std::isnan(values[i])) smallest[i] = values[i];
    }
  }
  Bytes encoded(parts[0].size());
  for (const double divisor : {1.0, 8.3, 4.0, 0x1p-1030}) {
    for (const DType dtype : {DType::kFloat64, DType::kFloat32}) {
      Bytes expected, plain(count * ElementBytes(dtype));
      for (const double sum : sums) reference::AppendAs(dtype, sum / divisor, expected);
      SumEncoded(format_, {terms, 0, divisor}, count, dtype, plain.data(), loops_);
      EXPECT_TRUE(reference::SameElements(dtype, plain, expected)) << divisor;
      SumEncoded(format_, {terms, 0, divisor}, count, std::nullopt, encoded.data(), loops_);
      EXPECT_TRUE(encoded == reference::Encode(format_, reference::AsFloats(dtype, expected)));
    }
  }
  ExtremeOfEncoded(format_, terms, true, count, encoded.data(), loops_);
  EXPECT_TRUE(encoded == reference::Encode(format_, largest));
  ExtremeOfEncoded(format_, terms, false, count, encoded.data(), loops_);
  EXPECT_TRUE(encoded == reference::Encode(format_, smallest));
}

TEST_P(CompressionTest, FindsTheFirstValueThatIsNotFinite) {
  const int64_t count = PageElements(format_) + 300;
  Floats x(count, IsQuantized(format_) ? kLargest : 65504);
  EXPECT_EQ(FindNotFinite(format_, reference::Encode(format_, x).data(), count), std::nullopt);
  for (const int64_t index : {count - 1, int64_t{1500}, int64_t{0}}) {
    x[index] = index == 0 ? NAN : -INFINITY;
    EXPECT_EQ(FindNotFinite(format_, reference::Encode(format_, x).data(), count),
              index - (IsQuantized(format_) ? index % BlockElements(format_) : 0));
  }
}

TEST_P(CompressionTest, AValueIsWithinOneAndAHalfQuantaOfItsElement) {
  Floats x = Awkward(20'480, /*finite=*/true);
  // The 16-bit formats overflow as their dtypes do. A quantized block never does.
  const float limit = IsQuantized(format_) ? kLargest : 60'000;
  for (float& element : x) element = std::clamp(element, -limit, limit);
  const Floats r = RemainderFor(x), values = RoundTrip(x, {r.data()});
  const int64_t block = IsQuantized(format_) ? BlockElements(format_) : 1;
  const double relative = std::array{1 / 127., 1 / 7., 0x1p-7, 0x1p-10}[int(format_) - 1];
  const double least = format_ == Compression::kFloat16 ? 0x1p-24 : 0x1p-119;
  for (int64_t first = 0; first < std::ssize(x); first += block) {
    double peak = 0;
    for (int64_t i = first; i < first + block; ++i) peak = std::max<double>(peak, std::fabs(x[i]));
    for (int64_t i = first; i < first + block; ++i)
      ASSERT_NEAR(values[i], x[i], 1.51 * std::max(peak * relative, least)) << i;
  }
}

TEST_P(CompressionTest, WithFeedbackTheErrorsOfRoundsDoNotAddUp) {
  Floats x(1024), remainder(x.size());
  for (float& element : x) element = normal_(random_);
  const Floats once = RoundTrip(x);
  double error_of_one = 0, error_of_all = 0;
  std::vector<double> totals(x.size());
  for (int round = 0; round < 100; ++round) {
    const Floats values = RoundTrip(x, {remainder.data(), remainder.data()});
    for (size_t i = 0; i < x.size(); ++i) totals[i] += values[i];
  }
  for (size_t i = 0; i < x.size(); ++i) {
    error_of_one += std::fabs(once[i] - x[i]);
    error_of_all += std::fabs(totals[i] - 100.0 * x[i]);
  }
  EXPECT_LT(error_of_all, 2 * error_of_one);
}

INSTANTIATE_TEST_SUITE_P(All, CompressionTest,
                         testing::Combine(testing::ValuesIn(kAllCompressions),
                                          testing::Range<size_t>(0, SupportedTileLoops().size())),
                         [](const auto& info) {
                           return std::string(CompressionName(std::get<0>(info.param))) + "_" +
                                  SupportedTileLoops()[std::get<1>(info.param)].instruction_set;
                         });

TEST(CompressionFor, SelectsLargeFloatsThatTheFormatNarrows) {
  using enum Compression;
  EXPECT_EQ(CompressionFor(kInt4, DType::kFloat16, 1024), kInt4);
  EXPECT_EQ(CompressionFor(kFloat16, DType::kFloat64, 1024), kFloat16);
  EXPECT_EQ(CompressionFor(kInt8, DType::kFloat32, 1023), kNone);
  EXPECT_EQ(CompressionFor(kInt8, DType::kInt32, 1024), kNone);
  EXPECT_EQ(CompressionFor(kFloat16, DType::kBFloat16, 1024), kNone);
  EXPECT_EQ(CompressionFor(kNone, DType::kFloat32, 1024), kNone);
}

TEST(ParseCompression, KnowsOnlyTheFourFormats) {
  EXPECT_EQ(ParseCompression("int4"), Compression::kInt4);
  EXPECT_EQ(ParseCompression("float16"), Compression::kFloat16);
  EXPECT_EQ(ParseCompression("none"), std::nullopt);
}

}  // namespace
}  // namespace fanfold::base
