// Digests equal the plain sum over the oracle, and faults change them.
#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>

#include "lanewise/verify.h"

namespace lanewise::verify {
namespace {

using enum DType;

Bits result_of(const Cast& cast, uint32_t input) {
  return canonical_bits({cast.to, oracle::cast(cast, input, oracle::noise(0, 0, input))});
}

TEST(VerifyDigest, ShortcutsEqualThePlainSum) {
  const std::vector<Cast> cases = digest_cases();
  // Around zero, ties, overflows, the infinities and the change of sign, as floats and as integers.
  for (uint32_t middle : {0x00001000u, 0x0000FFF0u, 0x2F800000u, 0x33000000u, 0x3F808000u,
                          0x43E80000u, 0x477FF000u, 0x4F000000u, 0x7F800000u, 0x80000000u,
                          0xBF000000u, 0xDF000000u, 0xFF800000u, 0xFFFFF000u}) {
    const DigestOptions part{.first = middle - 4096, .count = 8192, .threads = 3};
    const std::vector<uint64_t> digests = compute_digests(cases, part);
    for (size_t i = 0; i < cases.size(); ++i) {
      uint64_t sum = 0;
      for (uint64_t input = part.first; input < part.first + part.count; ++input) {
        sum += digest_term(input, result_of(cases[i], input));
      }
      ASSERT_EQ(digests[i], sum) << name(cases[i]) << " around " << std::hex << middle;
    }
  }
}

TEST(VerifyDigest, OneWrongBitChangesIt) {
  for (uint32_t input : {0u, 1u, 0x80000000u, 0xFFFFFFFFu}) {
    for (int bit = 0; bit < 64; ++bit) {
      EXPECT_NE(digest_term(input, 0), digest_term(input, Bits{1} << bit));
    }
  }
}

TEST(VerifyDigest, ErrorsWithAPatternDoNotCancel) {
  auto digest = [](auto result) {
    uint64_t sum = 0;
    for (uint32_t low = 0; low < 1024; ++low) {
      for (uint32_t input : {low, low | 0x80000000}) sum += digest_term(input, result(input));
    }
    return sum;
  };
  const uint64_t right = digest([](Bits x) { return x; });
  EXPECT_NE(right, digest([](Bits x) { return x ^ 1; }));
  EXPECT_NE(right, digest([](Bits x) { return x >> 31 ? x - 1 : x + 1; }));
  EXPECT_NE(right, digest([](Bits x) { return x ^ 0x80000000; }));
  EXPECT_NE(right, digest([](Bits x) { return x ^ Bits { 1 } << 63; }));
}

TEST(VerifyDigest, ListsEachDistinctCaseOnce) {
  const std::vector<Cast> cases = digest_cases();
  auto count = [&](DType from, DType to) {
    return std::ranges::count_if(cases, [&](Cast c) { return c.from == from && c.to == to; });
  };
  EXPECT_EQ(count(Float32, Float16), 10);
  EXPECT_EQ(count(Float32, Int8), 5);
  EXPECT_EQ(count(Float32, Float64), 2);
  EXPECT_EQ(count(Int32, BFloat16), 5);
  EXPECT_EQ(count(Int32, UInt64), 2);
  EXPECT_EQ(count(Int32, Int64), 1);
  EXPECT_EQ(count(UInt32, Bool), 1);
}

TEST(VerifyDigest, ChecksAgainstTheTable) {
  const Cast cast{Float32, Float64, Rounding::Up};
  const uint64_t digest = stored_digest(cast).value();
  EXPECT_TRUE(check_digest(cast, digest).passed());
  EXPECT_FALSE(check_digest(cast, digest + 1).passed());
}

TEST(VerifyDigest, RefusesBadArguments) {
  const Cast narrow{Float16, Float32};
  EXPECT_THROW(check_digest(narrow, 0), std::invalid_argument);
  EXPECT_THROW(compute_digests({&narrow, 1}), std::invalid_argument);
  EXPECT_THROW(compute_digests({}, {.first = 1}), std::invalid_argument);
  EXPECT_THROW(regenerate_digests("float128"), std::invalid_argument);
}

}  // namespace
}  // namespace lanewise::verify
