// The oracle against the host's own conversions and against values worked out from the formats.
#include <gtest/gtest.h>

#include <bit>
#include <cfenv>
#include <cmath>
#include <stdexcept>

#include "lanewise/verify.h"

namespace lanewise::verify {
namespace {

using enum DType;
using enum Rounding;

constexpr std::pair<Rounding, int> kHostModes[] = {
    {NearestEven, FE_TONEAREST}, {TowardZero, FE_TOWARDZERO}, {Up, FE_UPWARD}, {Down, FE_DOWNWARD}};

template <class From, class To>
To host_cast(From x) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    const Real whole = std::nearbyint(x);
    if (std::isnan(whole)) return 0;
    return whole <= Limits::min()   ? Limits::min()
           : whole >= Limits::max() ? Limits::max()
                                    : To(whole);
  } else {
    return static_cast<To>(x);
  }
}

template <class From, class To>
void expect_host_agrees(DType from, DType to) {
  for (auto [rounding, mode] : kHostModes) {
    auto launch = [mode = mode](const Batch& batch) {
      // Volatile keeps the conversions between the two changes of mode.
      auto* x = static_cast<const volatile From*>(batch.x);
      auto* results = static_cast<volatile To*>(batch.results);
      std::fesetround(mode);
      for (size_t i = 0; i < batch.count; ++i) results[i] = host_cast<From, To>(x[i]);
      std::fesetround(FE_TONEAREST);
    };
    const double fraction = sizeof(From) == 8 ? 0.01 : 2e-5;
    const Report report = run(cast_sweep({from, to, rounding}, launch), {.fraction = fraction});
    EXPECT_TRUE(report.passed()) << to_table({&report, 1});
  }
}

TEST(VerifyOracle, AgreesWithTheHostInEveryMode) {
  expect_host_agrees<double, float>(Float64, Float32);
  expect_host_agrees<float, double>(Float32, Float64);
  expect_host_agrees<int32_t, float>(Int32, Float32);
  expect_host_agrees<uint32_t, float>(UInt32, Float32);
  expect_host_agrees<int64_t, float>(Int64, Float32);
  expect_host_agrees<int64_t, double>(Int64, Float64);
  expect_host_agrees<uint64_t, float>(UInt64, Float32);
  expect_host_agrees<float, int8_t>(Float32, Int8);
  expect_host_agrees<float, uint32_t>(Float32, UInt32);
  expect_host_agrees<double, int64_t>(Float64, Int64);
  expect_host_agrees<double, uint64_t>(Float64, UInt64);
  expect_host_agrees<int64_t, uint16_t>(Int64, UInt16);
  expect_host_agrees<int16_t, uint64_t>(Int16, UInt64);
}

Bits cast_double(double x, DType to, Rounding rounding = NearestEven, bool saturate = false,
                 uint32_t noise = 0) {
  return oracle::cast({Float64, to, rounding, saturate}, std::bit_cast<Bits>(x), noise);
}

TEST(VerifyOracle, RoundsOnce) {
  EXPECT_EQ(value_of({Float16, cast_double(63343.99805, Float16)}), 63328);
  EXPECT_EQ(cast_double(1 + 0x1p-8 + 0x1p-30, BFloat16), 0x3F81u);
}

TEST(VerifyOracle, Overflows) {
  EXPECT_EQ(cast_double(464, Float8E4M3FN), 0x7Eu);
  EXPECT_EQ(cast_double(465, Float8E4M3FN), 0x7Fu);
  EXPECT_EQ(cast_double(3e10, Float8E4M3FN, NearestEven, true), 0x7Eu);
  EXPECT_EQ(cast_double(-1e9, Float16, Up), 0xFBFFu);
  EXPECT_EQ(cast_double(-1e9, Float16, Down), 0xFC00u);
  EXPECT_EQ(cast_double(INFINITY, Float16, TowardZero), 0x7C00u);
  EXPECT_EQ(cast_double(INFINITY, Float8E5M2FNUZ, TowardZero), 0x80u);
  EXPECT_EQ(cast_double(-INFINITY, Float8E5M2, Up, true), 0xFBu);
  EXPECT_EQ(cast_double(NAN, Float8E5M2, Up, true), 0x7Fu);
}

TEST(VerifyOracle, KeepsSubnormalsAndSignsOfZero) {
  EXPECT_EQ(cast_double(0x1p-20, Float16), 0x0010u);
  EXPECT_EQ(cast_double(-1e-300, Float16), 0x8000u);
  EXPECT_EQ(cast_double(-1e-300, Float8E4M3FNUZ), 0u);
  EXPECT_EQ(cast_double(-1e-300, Float8E4M3FNUZ, Down), 0x81u);
  EXPECT_EQ(oracle::cast({Float32, Float16}, 0x7F800001), 0x7FFFu);
}

TEST(VerifyOracle, IntegersAndBools) {
  EXPECT_EQ(oracle::cast({Int32, UInt8}, 0xFFFFFFFF), 0xFFu);
  EXPECT_EQ(oracle::cast({Int32, UInt8, NearestEven, true}, 0xFFFFFFFF), 0u);
  EXPECT_EQ(oracle::cast({UInt64, Int64, NearestEven, true}, UINT64_MAX), Bits{INT64_MAX});
  EXPECT_EQ(oracle::cast({Bool, Int8}, 0x80), 1u);
  EXPECT_EQ(oracle::cast({Int16, Bool}, 0x100), 1u);
  EXPECT_EQ(cast_double(-0.0, Bool), 0u);
  EXPECT_EQ(cast_double(NAN, Bool), 1u);
}

TEST(VerifyOracle, StochasticThresholdIsExact) {
  auto rounded = [](double x, DType to, uint32_t noise) {
    return value_of({to, cast_double(x, to, Stochastic, false, noise)});
  };
  EXPECT_EQ(rounded(-2.25, Int32, 0xBFFFFFFF), -2);
  EXPECT_EQ(rounded(-2.25, Int32, 0xC0000000), -3);
  EXPECT_EQ(rounded(0x1p-32, Int32, UINT32_MAX), 1);
  EXPECT_EQ(rounded(0x1.FFFFp-33, Int32, UINT32_MAX), 0);
  EXPECT_EQ(rounded(1.5, BFloat16, UINT32_MAX), 1.5);
  EXPECT_EQ(rounded(65520, Float16, 0x7FFFFFFF), 65504);
  EXPECT_EQ(rounded(65520, Float16, 0x80000000), kInfinity);
  EXPECT_EQ(rounded(65536, Float16, 0), kInfinity);
}

TEST(VerifyOracle, StochasticRoundingIsUnbiased) {
  const std::vector<float> x(100000, 0.3f);
  std::vector<uint8_t> results(x.size());
  oracle::cast_array({Float32, UInt8, Stochastic}, x.data(), results.data(), x.size(), 7, 2);
  double sum = 0;
  for (uint8_t result : results) sum += result;
  EXPECT_NEAR(sum / x.size(), 0.3, 4 * std::sqrt(0.3 * 0.7 / x.size()));
}

TEST(VerifyOracle, NoiseIsPinned) {
  EXPECT_EQ(oracle::noise(0, 0, 0), 0x81AC3EC8u);
  EXPECT_EQ(oracle::noise(0x100000002, 3, 0x400000005), 0x81FB6EB1u);
}

TEST(VerifyOracle, MovesBits) {
  EXPECT_EQ(oracle::join_words({0x3FF00000, 1}), 0x3FF0000000000001u);
  EXPECT_EQ(oracle::split_words(0x3FF0000000000001).high, 0x3FF00000u);
  EXPECT_EQ(value_of(oracle::bitcast({Int32, 0x3F800000}, Float32)), 1);
  EXPECT_THROW(oracle::bitcast({Int32, 0}, Float16), std::invalid_argument);
}

Real evaluate(const Call& call, Real x, DType type = Float32) {
  return value_of(oracle::evaluate(call, element_of(x, type)).rounded);
}

TEST(VerifyOracle, FunctionsMatchKnownValues) {
  using enum Function;
  const std::pair<Function, double> at_minus_two[] = {{Hardswish, -1.0 / 3},
                                                      {Hardsigmoid, 1.0 / 6},
                                                      {Gelu, -0.04550026389635842},
                                                      {GeluTanh, -0.04540230591222494},
                                                      {Silu, -0.2384058440442351},
                                                      {Sigmoid, 0.11920292202211755},
                                                      {Tanh, -0.9640275800758169},
                                                      {Exp, 0.1353352832366127},
                                                      {Expm1, -0.8646647167633873},
                                                      {Erf, -0.9953222650189527},
                                                      {Exp2, 0.25},
                                                      {Sin, -0.9092974268256817},
                                                      {Cos, -0.4161468365471424},
                                                      {Mish, -0.2525014826957089},
                                                      {Logsigmoid, -2.1269280110429727}};
  for (auto [function, value] : at_minus_two) {
    EXPECT_NEAR(evaluate({function}, -2, Float64), value, 1e-15) << name(function);
    EXPECT_EQ(evaluate({function}, -2), static_cast<float>(value)) << name(function);
  }
  EXPECT_EQ(evaluate({Log}, 2), 0.6931471805599453f);
  EXPECT_EQ(evaluate({Log2}, 8), 3);
  EXPECT_EQ(evaluate({Log1p}, 1), 0.6931471805599453f);
  EXPECT_EQ(evaluate({Softplus, 2, 20}, -1), 0.06346400552148625f);
  EXPECT_EQ(evaluate({Softplus, 2, 1}, 0.75), 0.75);
  EXPECT_EQ(evaluate({Elu, 2}, -2), -1.7293294335267746f);
  EXPECT_EQ(evaluate({Trunc}, -2.75), -2);
  EXPECT_EQ(evaluate({Copysign, -0.0}, 2), -2);
  EXPECT_EQ(evaluate({Pow, 3}, -2), -8);
  EXPECT_EQ(evaluate({LeakyRelu, 0.01}, -3), -3 * 0.01f);
  EXPECT_EQ(evaluate({Threshold, 1, 9}, 1), 9);
  EXPECT_EQ(evaluate({Hardshrink, -0.5}, 0.5), 0);
}

TEST(VerifyOracle, FunctionsAtTheirEdges) {
  using enum Function;
  for (int i = 0; i < static_cast<int>(Isinf); ++i) {
    EXPECT_TRUE(std::isnan(evaluate({static_cast<Function>(i)}, NAN)));
  }
  for (Function function : {Gelu, GeluTanh, Silu, Hardswish}) {
    EXPECT_EQ(evaluate({function}, -kInfinity), 0);
    EXPECT_EQ(evaluate({function}, kInfinity), kInfinity);
    EXPECT_EQ(evaluate({function}, 3e38f), 3e38f);
  }
  EXPECT_EQ(evaluate({Pow, 0}, NAN), 1);
  EXPECT_EQ(evaluate({Isinf}, NAN), 0);
  EXPECT_EQ(evaluate({NanToNum, 3, 4}, NAN), 3);
  EXPECT_EQ(evaluate({NanToNum, 3, 4}, -kInfinity, Float16), -65504);
  EXPECT_TRUE(std::signbit(evaluate({Clamp, 0, 1}, -0.0)));
  EXPECT_TRUE(std::isnan(evaluate({Clamp, NAN, 1}, 0)));
  EXPECT_EQ(evaluate({Clamp, 2, 1}, -2), 1);
  EXPECT_EQ(oracle::evaluate({Relu}, {Int64, (Bits{1} << 53) + 1}).rounded.bits,
            (Bits{1} << 53) + 1);
  EXPECT_EQ(evaluate({Abs}, -128, Int8), -128);
  EXPECT_THROW(evaluate({Gelu}, 1, Int8), std::invalid_argument);
}

TEST(VerifyOracle, Quantizes) {
  const Quantization q{UInt8, 0.5f, 3};
  EXPECT_EQ(oracle::quantize(1.25f, q), 5u);
  EXPECT_EQ(oracle::quantize(1.75f, q), 7u);
  EXPECT_EQ(oracle::quantize(NAN, q), 3u);
  EXPECT_EQ(oracle::quantize(-INFINITY, q), 0u);
  EXPECT_EQ(oracle::dequantize(0x80, {Int8, 0.5f, 2}), -65);
  EXPECT_EQ(oracle::evaluate_quantized({Function::Sigmoid}, 3, q, {UInt8, 1 / 256.f, 0}), 128u);
  EXPECT_THROW(oracle::quantize(0, {UInt8, 0, 0}), std::invalid_argument);
  EXPECT_THROW(oracle::quantize(0, {Int8, 1, 128}), std::invalid_argument);
}

}  // namespace
}  // namespace lanewise::verify
