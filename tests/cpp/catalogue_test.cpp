// The catalogue's shortcuts must find what a plain sweep finds.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "lanewise/activations.h"
#include "tools/catalogue/digest.h"
#include "tools/catalogue/group_check.h"
#include "tools/verify/functions.h"

namespace lanewise::verify {
namespace {

TEST(Catalogue, AWrongDigestLeadsToTheOneWrongInput) {
  constexpr uint32_t kWrong = 0x00512345;
  const Cast wanted{DType::UInt32, DType::Int32};
  const auto faulty = [](const Cast& cast, Value x, Value /*noise*/) {
    return lanewise::cast(where(x == kWrong, x + 1, x), cast.to);
  };
  const Report report = digest_job(Device(), {wanted}, faulty).run({})[0];
  ASSERT_EQ(report.mismatches(), 1U);
  ASSERT_EQ(report.failures.size(), 1U);
  EXPECT_EQ(report.failures[0].operands[0].bits, kWrong);
  EXPECT_EQ(report.failures[0].result.bits, kWrong + 1);
}

TEST(Catalogue, DeviceDigestsAreTheOracles) {
  // Each run starts before the infinities and NaNs of one sign.
  for (const uint64_t first : {0x7F7FF000U, 0xFF7FF000U}) {
    std::vector<Cast> casts;
    for (const DType to : all_dtypes()) casts.push_back({DType::Float32, to, Rounding::Up});
    const Digester digester(Device(), casts.size(), [&](Value index) {
      std::vector<Value> results;
      for (const Cast& each : casts) {
        results.push_back(cast(bitcast(index, each.from), each.to, each.rounding));
      }
      return results;
    });
    EXPECT_EQ(digester.sums(first, 10000), compute_digests(casts, {first, 10000}));
  }
}

/// A run of inputs around `middle`, with the result for one input near it moved by some steps.
Report sweep_near(const Call& call, float middle, int steps, bool screened) {
  const auto bits = std::bit_cast<uint32_t>(middle);
  const Operation operation = traced([&](Value x) {
    const Value result = bitcast(cast(apply(call, x), DType::Float32), DType::Int32);
    const Value moved = where(bitcast(x, DType::UInt32) == bits + 1234, result + steps, result);
    return std::vector{bitcast(moved, DType::Float32)};
  });
  Sweep sweep = function_sweep(call, DType::Float32, {});
  if (screened) sweep.screen = float32_screen(call);
  return run_on(Device(), {&sweep, 1}, operation, {.first = bits - 3000U, .count = 7096})[0];
}

TEST(Catalogue, TheScreenChangesNoReport) {
  for (const Call& call : all_calls()) {
    if (is_binary(call.function)) continue;
    for (const float middle : {1e-40F, 1e-20F, 0.5F, -1.F, -12.5F, 88.7228F, -90.F, INFINITY}) {
      for (const int steps : {0, 9, -2000}) {
        Report plain = sweep_near(call, middle, steps, false);
        Report screened = sweep_near(call, middle, steps, true);
        plain.seconds = screened.seconds = 0;
        ASSERT_EQ(to_table({&plain, 1}), to_table({&screened, 1})) << middle << " " << steps;
        for (int i = 0; i < kInputClassCount; ++i) {
          ASSERT_EQ(plain.by_class[i].checked, screened.by_class[i].checked) << plain.name;
        }
        if (middle == 0.5F) {
          EXPECT_EQ(screened.mismatches(), steps == 0 ? 0U : 1U) << plain.name;
        }
      }
    }
  }
}

/// Holds a formula to the sums of rows.
Report as_row_sums(Value (*formula)(Value)) {
  const Kernel faulty = kernel("faulty", {"x"}, formula);
  const auto run = [&](std::span<const Tensor> in) { return faulty({in[0]}); };
  const auto sums = [](std::span<const Matrix> in) {
    return std::vector{oracle::sums(in[0], {1, 13})};
  };
  return run_on(Device(), GroupCheck{"rows", {{50, 13}}, run, sums}, {});
}

uint64_t mismatches(const Report& report, InputClass among) {
  return report.by_class[static_cast<int>(among)].mismatches;
}

TEST(Catalogue, AGroupCheckFindsEachKindOfFault) {
  EXPECT_TRUE(as_row_sums([](Value x) { return sum(x, kRow); }).passed());

  const Report reordered = as_row_sums([](Value x) {
    const Value is_odd = (index(-1) & 1) == 1;
    return sum(where(is_odd, x, 0), kRow) + sum(where(is_odd, 0, x), kRow);
  });
  EXPECT_GT(mismatches(reordered, InputClass::Ordinary), 0U);

  const Report flushing =
      as_row_sums([](Value x) { return sum(where(abs(x) < 0x1p-126, 0, x), kRow); });
  EXPECT_EQ(mismatches(flushing, InputClass::Subnormal), 50U);
  EXPECT_EQ(flushing.mismatches(), 50U);

  const Report hiding = as_row_sums([](Value x) { return sum(where(isnan(x), 0, x), kRow); });
  EXPECT_GT(mismatches(hiding, InputClass::NaN), 0U);

  const Report one_row = as_row_sums([](Value x) { return sum(x + (index(0) == 7), kRow); });
  ASSERT_FALSE(one_row.failures.empty());
  for (const Observation& failure : one_row.failures) EXPECT_EQ(failure.operands[1].bits, 7U);
}

// The builds that have no Python, for Arm among them, get their share of the verifier here.
TEST(Catalogue, TheCpuPassesAThinSweep) {
  for (const char* pattern :
       {"pinned/", "quantiz", "cast/float32/", "cast/*/bfloat16/", "group/"}) {
    const std::vector<Report> reports = run_cases({pattern}, quick());
    EXPECT_FALSE(reports.empty());
    for (const Report& report : reports) EXPECT_TRUE(report.passed()) << to_table({&report, 1});
  }
}

TEST(Catalogue, RunsASelection) {
  const Selection selection{"cast/float16/int8/"};
  const std::vector<Report> reports = run_cases(selection, quick());
  ASSERT_EQ(reports.size(), 10U);
  EXPECT_EQ(reports.back().name, case_names(selection).back());
  for (const Report& report : reports) EXPECT_TRUE(report.passed()) << to_table({&report, 1});
}

}  // namespace
}  // namespace lanewise::verify
