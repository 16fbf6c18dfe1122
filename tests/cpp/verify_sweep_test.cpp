// Sweeps find planted faults, cover what they claim to, and report it.
#include <gtest/gtest.h>

#include <bit>
#include <cfenv>
#include <cmath>
#include <set>
#include <stdexcept>

#include "lanewise/verify.h"

namespace lanewise::verify {
namespace {

using enum DType;

const Options kThin{.fraction = 1e-5};
const Cast kToBFloat16{Float32, BFloat16};

template <class From, class Kernel>
Launch each(Kernel kernel) {
  return [=](const Batch& batch) {
    auto* x = static_cast<const From*>(batch.x);
    auto* results = static_cast<decltype(kernel(*x))*>(batch.results);
    for (size_t i = 0; i < batch.count; ++i) results[i] = kernel(x[i]);
  };
}

uint16_t to_bfloat16(uint32_t x) {
  return (x & 0x7FFFFFFF) > 0x7F800000 ? 0xFFC1 : (x + 0x7FFF + (x >> 16 & 1)) >> 16;
}

uint64_t mismatches(const Report& report, InputClass input_class) {
  return report.by_class[static_cast<int>(input_class)].mismatches;
}

double worst(const Report& report, Metric metric) {
  return report.worst[static_cast<int>(metric)].value().verdict.error;
}

bool contains(const std::string& text, const char* part) { return text.find(part) != text.npos; }

TEST(VerifySweep, PassesARightKernel) {
  const Report report = run(cast_sweep(kToBFloat16, each<uint32_t>(to_bfloat16)), kThin);
  EXPECT_TRUE(report.passed());
  EXPECT_EQ(report.coverage, Coverage::Thinned);
  for (const Tally& tally : report.by_class) EXPECT_GT(tally.checked, 0u);
}

TEST(VerifySweep, FindsAWrongTie) {
  auto ties_away = [](uint32_t x) { return to_bfloat16((x & 0xFFFF) == 0x8000 ? x + 1 : x); };
  const Report report = run(cast_sweep(kToBFloat16, each<uint32_t>(ties_away)), kThin);
  EXPECT_GT(mismatches(report, InputClass::Ordinary), 0u);
  EXPECT_EQ(report.failures.size(), kThin.failures_kept);
  EXPECT_EQ(report.failures[0].operands[0].bits, 0x8000u);
}

TEST(VerifySweep, FindsFlushedSubnormals) {
  auto flushes = [](uint32_t x) { return to_bfloat16(x & 0x7F800000 ? x : x & 0x80000000); };
  const Report report = run(cast_sweep(kToBFloat16, each<uint32_t>(flushes)), kThin);
  EXPECT_FALSE(report.passed());
  EXPECT_EQ(mismatches(report, InputClass::Subnormal), report.mismatches());
}

TEST(VerifySweep, FindsANanCutDownToInfinity) {
  auto truncates = [](uint32_t x) { return uint16_t(x >> 16); };
  const Cast cast{Float32, BFloat16, Rounding::TowardZero};
  const Report report = run(cast_sweep(cast, each<uint32_t>(truncates)), kThin);
  EXPECT_FALSE(report.passed());
  EXPECT_EQ(mismatches(report, InputClass::NaN), report.mismatches());
}

TEST(VerifySweep, FindsDoubleRoundingWithoutRandomInputs) {
  auto through_float = [](auto x) { return to_bfloat16(std::bit_cast<uint32_t>(float(x))); };
  for (const Sweep& sweep : {cast_sweep({Float64, BFloat16}, each<double>(through_float)),
                             cast_sweep({Int64, BFloat16}, each<int64_t>(through_float))}) {
    const Report report = run(sweep, {.samples = 0});
    EXPECT_EQ(report.coverage, Coverage::Sampled);
    EXPECT_GT(mismatches(report, InputClass::Ordinary), 0u);
  }
}

Report with_one_wrong_value(const Options& options) {
  auto kernel = [](uint32_t x) { return uint16_t(to_bfloat16(x) + (x == 0x3F812345)); };
  Sweep sweep = cast_sweep(kToBFloat16, each<uint32_t>(kernel));
  sweep.operands = {{Float32, 1, 1.125}};
  return run(sweep, options);
}

TEST(VerifySweep, FindsAndReportsOneWrongValue) {
  Report report = with_one_wrong_value({.memory_limit = 100000, .threads = 3});
  EXPECT_EQ(report.coverage, Coverage::Exhaustive);
  EXPECT_EQ(report.checked(), (1u << 20) + 1);
  EXPECT_EQ(report.mismatches(), 1u);

  const std::string table = to_table({&report, 1});
  EXPECT_TRUE(contains(table, "(0x3f812345) gave 1.015625 (0x3f82), expected 1.0078125 (0x3f81)"))
      << table;
  report.implementation = "a \"quote\"";
  const std::string json = to_json({&report, 1});
  EXPECT_TRUE(contains(json, R"("passed": false, "implementation": "a \u0022quote\u0022")"))
      << json;
  EXPECT_TRUE(contains(json, R"("result": {"value": "1.015625", "bits": "0x3f82"})")) << json;
}

TEST(VerifySweep, FindsResultsThatWereNeverWritten) {
  EXPECT_EQ(run(cast_sweep({Int8, Bool}, [](const Batch&) {})).mismatches(), 256u);
}

TEST(VerifySweep, ReportDependsOnNeitherThreadsNorBatchesNorFloatMode) {
  auto report_with = [](int threads, size_t memory_limit, int mode) {
    auto kernel = [](uint16_t x) { return x; };
    std::fesetround(mode);
    Report report = run(function_sweep({Function::Tanh}, Float16, each<uint16_t>(kernel)),
                        {.memory_limit = memory_limit, .threads = threads});
    std::fesetround(FE_TONEAREST);
    report.seconds = 0;
    return to_json({&report, 1});
  };
  EXPECT_EQ(report_with(1, 1 << 20, FE_TONEAREST), report_with(3, 10000, FE_UPWARD));
}

TEST(VerifySweep, KeepsToTheMemoryLimitAndReportsProgress) {
  uint64_t launched = 0, reported = 0;
  auto launch = [&](const Batch& batch) {
    EXPECT_LE(batch.count * 6, 6001u);
    launched += batch.count;
    oracle::cast_array({Float16, Int32, Rounding::Stochastic}, batch.x, batch.results, batch.count);
  };
  auto progress = [&](uint64_t done, uint64_t total) {
    EXPECT_EQ(done, launched);
    EXPECT_EQ(total, 65536u);
    reported = done;
  };
  const Sweep sweep =
      cast_sweep({Float16, Int32, Rounding::Stochastic}, launch, NoiseIndex::PositionInBatch);
  EXPECT_TRUE(run(sweep, {.memory_limit = 6001, .progress = progress}).passed());
  EXPECT_EQ(reported, 65536u);
}

std::multiset<Bits> inputs_of(const Range& range, Options options = {}) {
  std::multiset<Bits> seen;
  auto reference = [&](const Sample& sample) {
    seen.insert(sample.x.bits);
    return exactly({Bool, 0});
  };
  options.threads = 1;
  run({"inputs", {range}, Bool, [](const Batch&) {}, reference}, options);
  return seen;
}

TEST(VerifySweep, RangesHoldExactlyTheirValues) {
  for (DType type : {Int8, UInt8, Float8E4M3FN, Float8E5M2, Float8E4M3FNUZ}) {
    for (const Range& range : {Range{type, -2.6, 3.1}, {type, 0, kInfinity}, {type, -1e9, 0}}) {
      std::multiset<Bits> expected;
      for (Bits bits = 0; bits < 256; ++bits) {
        const Real value = value_of({type, bits});
        if (range.low <= value && value <= range.high) expected.insert(bits);
      }
      EXPECT_EQ(inputs_of(range), expected) << lanewise::name(type) << " from " << range.low;
    }
  }
}

TEST(VerifySweep, SamplesFollowTheRangeAndTheSeed) {
  const Range range{Float64, 2, 9};
  const auto inputs = inputs_of(range, {.samples = 1000, .seed = 1});
  EXPECT_EQ(value_of({Float64, *inputs.begin()}), 2);
  EXPECT_EQ(value_of({Float64, *inputs.rbegin()}), 9);
  EXPECT_EQ(inputs, inputs_of(range, {.samples = 1000, .seed = 1}));
  EXPECT_NE(inputs, inputs_of(range, {.samples = 1000, .seed = 2}));
}

TEST(VerifySweep, ThinsEvenly) {
  const auto inputs = inputs_of({UInt32}, {.fraction = 0x1p-16});
  for (Bits part = 0; part < 1 << 16; ++part)
    ASSERT_EQ(*inputs.lower_bound(part << 16) >> 16, part);
}

TEST(VerifySweep, TakesTwoOperandsAndAReferenceOfTheCallers) {
  auto maximum = [](const Batch& batch) {
    auto *x = static_cast<const float*>(batch.x), *y = static_cast<const float*>(batch.y);
    auto* results = static_cast<float*>(batch.results);
    for (size_t i = 0; i < batch.count; ++i) results[i] = x[i] > y[i] ? x[i] : y[i];
  };
  auto keeps_nan = [](const Sample& sample) {
    const Real x = value_of(sample.x), y = value_of(sample.y);
    return exactly(x > y || std::isnan(x) ? sample.x : sample.y);
  };
  const Report report =
      run({"max", {{Float32}, {Float32}}, Float32, maximum, keeps_nan}, {.samples = 1000});
  EXPECT_EQ(report.coverage, Coverage::Sampled);
  EXPECT_EQ(report.failures.at(0).operands.size(), 2u);
  EXPECT_EQ(mismatches(report, InputClass::NaN), report.mismatches());
}

TEST(VerifySweep, MeasuresErrors) {
  const Element result = element_of(4 + 0x1p-20, Float32);
  const Expected four = nearest(4, Float32);
  EXPECT_EQ(within_ulp(2)({}, result, four).error, 2);
  EXPECT_TRUE(within_ulp(2)({}, result, four).passed);
  EXPECT_FALSE(within_ulp(1.9)({}, result, four).passed);
  EXPECT_EQ(within_absolute(1)({}, result, four).error, 0x1p-20);
  EXPECT_EQ(within_relative(1)({}, result, four).error, 0x1p-22);
  EXPECT_EQ(within_ulp(1)({}, {Float32, 3}, nearest(0, Float32)).error, 3);
  EXPECT_FALSE(within_absolute(1e30)({}, element_of(NAN, Float32), four).passed);
  EXPECT_FALSE(within_absolute(1e30)({}, result, nearest(NAN, Float32)).passed);
  EXPECT_TRUE(within_ulp(1)({}, element_of(kInfinity, Float32), nearest(1e50, Float32)).passed);
}

TEST(VerifySweep, HoldsGeluToItsBounds) {
  auto careful = [](float x) -> float {
    return x < -12 ? 0 : x / 2.0 * std::erfc(-x / std::sqrt(2.0));
  };
  const Report good = run(function_sweep({Function::Gelu}, Float32, each<float>(careful)), kThin);
  EXPECT_TRUE(good.passed()) << to_table({&good, 1});
  EXPECT_NEAR(worst(good, Metric::Ulp), 0.5, 0.01);

  auto cancels = [](float x) { return x / 2 * (1 + std::erf(x / std::sqrt(2.0f))); };
  Sweep sweep = function_sweep({Function::Gelu}, Float32, each<float>(cancels));
  sweep.operands = {{Float32, -8, 8}};
  const Report bad = run(sweep, kThin);
  EXPECT_FALSE(bad.passed());
  EXPECT_GE(worst(bad, Metric::Relative), 1);
}

TEST(VerifySweep, QuantizedFunctionsMayDifferOnlyAtATie) {
  const Quantization in{UInt8, 0.1f, 128}, out{UInt8, 1, 0};
  auto passes_with = [&](uint8_t first_one) {
    auto step = [=](uint8_t code) { return uint8_t(code >= first_one); };
    return run(quantized_function_sweep({Function::Sigmoid}, in, out, each<uint8_t>(step)))
        .passed();
  };
  EXPECT_FALSE(passes_with(127));
  EXPECT_TRUE(passes_with(128));
  EXPECT_TRUE(passes_with(129));
  EXPECT_FALSE(passes_with(130));
}

TEST(VerifySweep, KnowsQuantizationAndBitMoves) {
  auto join = [](const Batch& batch) {
    auto *x = static_cast<const uint32_t*>(batch.x), *y = static_cast<const uint32_t*>(batch.y);
    auto* results = static_cast<uint64_t*>(batch.results);
    for (size_t i = 0; i < batch.count; ++i) results[i] = uint64_t{x[i]} << 32 | y[i];
  };
  auto quantize = [](float x) -> uint8_t {
    return std::isnan(x) ? 3 : std::fmin(std::fmax(std::rint(x / 0.1f) + 3, 0), 255);
  };
  for (const Sweep& sweep :
       {join_words_sweep(join),
        split_words_sweep(&oracle::Words::low, each<uint64_t>([](Bits x) { return uint32_t(x); })),
        bitcast_sweep(Float16, Int16, each<uint16_t>([](uint16_t x) { return x; })),
        quantize_sweep({UInt8, 0.1f, 3}, each<float>(quantize)),
        dequantize_sweep({Int8, 0.1f, 3}, each<int8_t>([](int x) { return (x - 3) * 0.1f; }))}) {
    const Report report = run(sweep, kThin);
    EXPECT_TRUE(report.passed()) << to_table({&report, 1});
  }
}

TEST(VerifySweep, RefusesBadArguments) {
  const Sweep good = cast_sweep({Int8, Int8}, [](const Batch&) {});
  for (const Options& options : {Options{.fraction = 0},
                                 {.fraction = NAN},
                                 {.fraction = 2},
                                 {.samples = UINT64_MAX},
                                 {.memory_limit = 1},
                                 {.threads = -1}}) {
    EXPECT_THROW(run(good, options), std::invalid_argument);
  }
  std::vector<Sweep> bad(4, good);
  bad[0].operands = {};
  bad[1].operands = {{Int8, 0.2, 0.8}};
  bad[2].launch = nullptr;
  bad[3].result = Int16;
  for (const Sweep& sweep : bad) EXPECT_THROW(run(sweep, {.threads = 3}), std::invalid_argument);
}

}  // namespace
}  // namespace lanewise::verify
