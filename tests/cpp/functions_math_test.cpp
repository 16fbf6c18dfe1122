// The elementary functions against libm in higher precision.
//
// LANEWISE_SWEEP_STRIDE=1 visits every float32 input and prints the errors quoted in src/math.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <numbers>
#include <random>
#include <string>
#include <type_traits>

#include "plain.h"

namespace lanewise::testing {
namespace {

namespace math {
#include "math/functions-inl.h"

template <class T>
Plain<T> softplus(Plain<T> x) {
  return softplus(x, Plain<T>(0));
}
}  // namespace math

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

namespace exact {

constexpr auto exp = [](auto x) { return std::exp(x); };
constexpr auto expm1 = [](auto x) { return std::expm1(x); };
constexpr auto log = [](auto x) { return std::log(x); };
constexpr auto exp2 = [](auto x) { return std::exp2(x); };
constexpr auto log2 = [](auto x) { return std::log2(x); };
constexpr auto log1p = [](auto x) { return std::log1p(x); };
constexpr auto sin = [](auto x) { return std::sin(x); };
constexpr auto cos = [](auto x) { return std::cos(x); };
constexpr auto softplus = [](auto x) { return x > 50 ? x : std::log1p(std::exp(x)); };
constexpr auto tanh = [](auto x) { return std::tanh(x); };
constexpr auto erf = [](auto x) { return std::erf(x); };
constexpr auto sigmoid = [](auto x) { return 1 / (1 + std::exp(-x)); };
constexpr auto hardsigmoid = []<class W>(W x) { return std::clamp<W>(x + 3, 0, 6) / 6; };

constexpr auto gated = []<class W>(W x, W gate) { return gate == 0 ? W(-0.0) : x * gate; };
constexpr auto silu = [](auto x) { return gated(x, sigmoid(x)); };
constexpr auto mish = [](auto x) { return gated(x, std::tanh(softplus(x))); };
constexpr auto hardswish = [](auto x) { return gated(x, hardsigmoid(x)); };
constexpr auto gelu = []<class W>(W x) {
  return gated(x, std::erfc(-x / std::numbers::sqrt2_v<W>) / 2);
};
constexpr auto gelu_tanh = []<class W>(W x) {
  constexpr W kScale = 2 * std::numbers::sqrt2_v<W> * std::numbers::inv_sqrtpi_v<W>;
  return gated(x, sigmoid(kScale * (x + W(0.044715L) * x * x * x)));
};

}  // namespace exact

/// What numerics allows a function beyond its bound in ULP.
enum class Tail {
  kNone,
  kMayVanish,  ///< Where x < -1 and the result is under 1e-30, it may lie nearer to zero.
  kRelative,   ///< That, and a relative bound for x < -1.
};

/// The spacing at `value` of a format with this many digits and this smallest normal exponent.
template <class W>
W spacing(W value, int digits, int min_exponent) {
  return std::ldexp(W(1), std::max(std::ilogb(value), min_exponent) - digits + 1);
}

template <class T, class W>
double error_in_ulp(T got, W want) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(want) || std::isnan(got)) return std::isnan(want) == std::isnan(got) ? 0 : kInf;
  if (std::signbit(got) != std::signbit(want)) return kInf;
  if (std::isinf(T(want))) return got == T(want) ? 0 : kInf;
  return double(std::abs(got - want) / spacing(want, Limits::digits, Limits::min_exponent - 1));
}

template <class T, class W>
bool vanishes(Tail tail, T x, T got, W want) {
  return tail != Tail::kNone && x < -1 && std::abs(want) < 1e-30 &&
         std::abs(got) <= std::abs(want) && std::signbit(got) == std::signbit(want);
}

struct Worst {
  double error = 0;
  double at = 0;

  void add(double candidate, double x) {
    if (!(candidate <= error)) *this = {std::isnan(candidate) ? kInf : candidate, x};
  }

  void expect_within(double bound, const char* unit) const {
    EXPECT_LE(error, bound) << unit << " at " << std::hexfloat << at;
    std::cout << "  " << error << ' ' << unit << " at " << at << '\n';
  }
};

template <class T>
void visit_edges(auto visit) {
  using Limits = std::numeric_limits<T>;
  for (T x : {T(0), Limits::denorm_min(), Limits::min(), T(1), T(3), Limits::max(), T(kInf),
              std::log(Limits::max()), std::log(Limits::denorm_min()), T(kNan)}) {
    for (T near : {std::nextafter(x, T(0)), x, std::nextafter(x, T(kInf))}) {
      visit(near);
      visit(-near);
    }
  }
}

void sweep(float, auto visit) {
  const char* setting = std::getenv("LANEWISE_SWEEP_STRIDE");
  const int stride = setting ? std::max(1, std::stoi(setting)) : 4099;
  for (std::uint64_t bits = 0; bits >> 32 == 0; bits += stride) {
    visit(std::bit_cast<float>(std::uint32_t(bits)));
  }
  visit_edges<float>(visit);
}

void sweep(double, auto visit) {
  std::mt19937_64 random(1);
  std::uniform_real_distribution<double> uniform(-1, 1);
  for (int i = 0; i < 30'000; ++i) {
    visit(std::bit_cast<double>(random()));
    for (double range : {1e-310, 1e-3, 1.5, 6.0, 45.0, 760.0}) visit(range * uniform(random));
  }
  visit_edges<double>(visit);
}

template <class T>
void check(auto function, auto reference, double ulps, Tail tail) {
  constexpr bool kSingle = std::is_same_v<T, float>;
  using Wide = std::conditional_t<kSingle, double, long double>;
  Worst in_ulp, relative;
  sweep(T(), [&](T x) {
    const T got = function(Plain<T>(x)).raw;
    const Wide want = reference(Wide(x));
    if (vanishes(tail, x, got, want)) return;
    if (tail == Tail::kRelative && x < -1) {
      const Wide floor = std::numeric_limits<T>::min();
      relative.add(double(std::abs(got - want) / std::max(std::abs(want), floor)), x);
    } else {
      in_ulp.add(error_in_ulp(got, want), x);
    }
  });
  in_ulp.expect_within(ulps, "ULP");
  if (tail == Tail::kRelative) relative.expect_within(kSingle ? 0x1p-15 : 1e-12, "relative");
}

/// Rounding adds half an ULP, so the float32 value may be off by the other half. Every fp8 format
/// is coarser than float16 throughout.
void check_brief(auto function, auto reference, Tail tail) {
  Worst worst;
  sweep(float(), [&](float x) {
    const float got = function(Plain<float>(x)).raw;
    const double want = reference(double(x));
    if (vanishes(tail, x, got, want)) return;
    if (!std::isfinite(want) || want == 0) return worst.add(error_in_ulp(got, want), x);
    worst.add(std::abs(got - want) / std::min(spacing(want, 11, -14), spacing(want, 8, -126)), x);
  });
  worst.expect_within(0.5, "ULP of float16 or bfloat16");
}

#define FUNCTION(name) [](auto x) { return math::name(x); }

#define TEST_BOUND(name, ulps, tail)                                                             \
  TEST(FunctionsMath, name##_float32) { check<float>(FUNCTION(name), exact::name, ulps, tail); } \
  TEST(FunctionsMath, name##_float64) { check<double>(FUNCTION(name), exact::name, ulps, tail); }

#define TEST_BRIEF(name, tail) \
  TEST(FunctionsMath, name##_brief) { check_brief(FUNCTION(name##_brief), exact::name, tail); }

TEST_BOUND(exp, 3, Tail::kNone)
TEST_BOUND(expm1, 3, Tail::kNone)
TEST_BOUND(log, 3, Tail::kNone)
TEST_BOUND(exp2, 3, Tail::kNone)
TEST_BOUND(log2, 3, Tail::kNone)
TEST_BOUND(log1p, 3, Tail::kNone)
TEST_BOUND(sin, 3, Tail::kNone)
TEST_BOUND(cos, 3, Tail::kNone)
TEST_BOUND(tanh, 3, Tail::kNone)
TEST_BOUND(erf, 3, Tail::kNone)
TEST_BOUND(sigmoid, 3, Tail::kMayVanish)
TEST_BOUND(silu, 4, Tail::kMayVanish)
TEST_BOUND(softplus, 4, Tail::kNone)
TEST_BOUND(mish, 4, Tail::kNone)
TEST_BOUND(gelu, 4, Tail::kRelative)
TEST_BOUND(gelu_tanh, 4, Tail::kRelative)
TEST_BOUND(hardsigmoid, 4, Tail::kNone)
TEST_BOUND(hardswish, 4, Tail::kNone)

TEST_BRIEF(tanh, Tail::kNone)
TEST_BRIEF(sigmoid, Tail::kMayVanish)
TEST_BRIEF(silu, Tail::kMayVanish)
TEST_BRIEF(gelu, Tail::kMayVanish)
TEST_BRIEF(gelu_tanh, Tail::kMayVanish)

/// The floats beside multiples of pi / 2, where the reduction cancels most of its digits.
template <class T>
void check_near_right_angles(std::initializer_list<T> nearest_of_all) {
  Worst worst;
  const auto visit = [&](T x) {
    worst.add(error_in_ulp(math::sin(Plain<T>(x)).raw, std::sin(static_cast<long double>(x))), x);
    worst.add(error_in_ulp(math::cos(Plain<T>(x)).raw, std::cos(static_cast<long double>(x))), x);
  };
  std::ranges::for_each(nearest_of_all, visit);
  for (int64_t n = 1; n < int64_t{1} << 50; n += n / 10000 + 1) {
    visit(T(static_cast<long double>(n) * std::numbers::pi_v<long double> / 2));
  }
  worst.expect_within(3, "ULP");
}

TEST(FunctionsMath, right_angles_float32) {
  check_near_right_angles<float>({0x1.f9cbe2p7F, 0x1.47d0fep34F, 0x1.f37c8ap95F});
}

TEST(FunctionsMath, right_angles_float64) {
  check_near_right_angles<double>(
      {0x1.6c6cbc45dc8dep5, 0x1.b951f1572eba5p23, 0x1.6ac5b262ca1ffp849});
}

/// Each base meets exponents that take it anywhere in T's range, and a little beyond.
template <class T>
void check_pow() {
  using Wide = std::conditional_t<std::is_same_v<T, float>, double, long double>;
  Worst worst;
  const auto visit = [&](T x, T y) {
    worst.add(error_in_ulp(math::pow(Plain<T>(x), Plain<T>(y)).raw, std::pow(Wide(x), Wide(y))), x);
  };
  std::mt19937_64 random(2);
  std::uniform_real_distribution<Wide> uniform(-1.2, 1.2);
  sweep(T(), [&](T x) {
    const T y = T(uniform(random) * std::numeric_limits<T>::max_exponent / std::log2(std::abs(x)));
    visit(x, std::signbit(x) ? std::round(y) : y);
  });
  visit_edges<T>([&](T x) {
    visit_edges<T>([&](T y) { visit(x, y); });
    // The last fractions, and the last odd numbers.
    for (const T y : {T(0.5), T(1), T(2)}) {
      for (const T step : {T(-1), T(-0.5), T(0), T(1), T(2)}) {
        visit(x, y / std::numeric_limits<T>::epsilon() + step);
      }
    }
  });
  worst.expect_within(4, "ULP");

  for (int base = -300; base <= 300; ++base) {
    Wide power = base;
    for (int n = 1; n < 60 && std::abs(power) < 1 / std::numeric_limits<T>::epsilon(); ++n) {
      EXPECT_EQ(math::pow(Plain<T>(T(base)), Plain<T>(T(n))).raw, power) << base << " ** " << n;
      power *= base;
    }
  }
}

TEST(FunctionsMath, pow_float32) { check_pow<float>(); }
TEST(FunctionsMath, pow_float64) { check_pow<double>(); }

/// Each case is an input and its exact result, down to the sign of a zero.
template <class T>
void expect_exact(const char* name, auto function,
                  std::initializer_list<std::array<double, 2>> cases) {
  for (auto [x, want] : cases) {
    const T got = function(Plain<T>(T(x))).raw;
    EXPECT_EQ(error_in_ulp(got, T(want)), 0) << name << '(' << x << ") gave " << got;
  }
}

#define EXPECT_EXACT(T, name, ...) expect_exact<T>(#name, FUNCTION(name), {__VA_ARGS__})

template <class T>
void check_exact_values() {
  constexpr double kTiny = std::numeric_limits<T>::denorm_min();
  EXPECT_EXACT(T, exp, {-kInf, 0}, {0, 1}, {kInf, kInf});
  EXPECT_EXACT(T, expm1, {-kInf, -1}, {-0.0, -0.0}, {kTiny, kTiny}, {kInf, kInf});
  EXPECT_EXACT(T, log, {-1, kNan}, {-0.0, -kInf}, {0, -kInf}, {1, 0}, {kInf, kInf});
  EXPECT_EXACT(T, exp2, {-kInf, 0}, {-149, 0x1p-149}, {0, 1}, {127, 0x1p127}, {kInf, kInf});
  EXPECT_EXACT(T, log2, {-1, kNan}, {0, -kInf}, {0x1p-149, -149}, {1, 0}, {8, 3}, {kInf, kInf});
  EXPECT_EXACT(T, log1p, {-2, kNan}, {-1, -kInf}, {-0.0, -0.0}, {kTiny, kTiny}, {kInf, kInf});
  EXPECT_EXACT(T, sin, {-kInf, kNan}, {-0.0, -0.0}, {0, 0}, {kTiny, kTiny}, {kInf, kNan});
  EXPECT_EXACT(T, cos, {-kInf, kNan}, {0, 1}, {kTiny, 1}, {std::numbers::pi, -1}, {kInf, kNan});
  EXPECT_EXACT(T, softplus, {-kInf, 0}, {50, 50}, {kInf, kInf});
  EXPECT_EXACT(T, mish, {-kInf, -0.0}, {-0.0, -0.0}, {0, 0}, {25, 25}, {3e38, 3e38}, {kInf, kInf});
  EXPECT_EXACT(T, tanh, {-kInf, -1}, {-0.0, -0.0}, {0, 0}, {kTiny, kTiny}, {46, 1});
  EXPECT_EXACT(T, erf, {-kInf, -1}, {-0.0, -0.0}, {0, 0}, {kInf, 1});
  EXPECT_EXACT(T, sigmoid, {-kInf, 0}, {0, 0.5}, {kInf, 1});
  EXPECT_EXACT(T, silu, {-kInf, -0.0}, {-0.0, -0.0}, {0, 0}, {3e38, 3e38});
  EXPECT_EXACT(T, gelu, {-kInf, -0.0}, {-0.0, -0.0}, {0, 0}, {3e38, 3e38});
  EXPECT_EXACT(T, gelu_tanh, {-kInf, -0.0}, {-0.0, -0.0}, {10.5, 10.5}, {20.625, 20.625});
  EXPECT_EXACT(T, hardsigmoid, {-kInf, 0}, {-3, 0}, {0, 0.5}, {3, 1}, {kInf, 1});
  EXPECT_EXACT(T, hardswish, {-kInf, -0.0}, {-0.0, -0.0}, {3, 3}, {3e38, 3e38});
}

TEST(FunctionsMath, exact_values_float32) {
  check_exact_values<float>();
  EXPECT_EXACT(float, gelu_tanh, {-13.24, -0.0});
}

TEST(FunctionsMath, exact_values_float64) { check_exact_values<double>(); }

TEST(FunctionsMath, exact_values_brief) {
  EXPECT_EXACT(float, sigmoid_brief, {-kInf, 0}, {0, 0.5}, {kInf, 1});
  EXPECT_EXACT(float, silu_brief, {-kInf, -0.0}, {3e38, 3e38});
  EXPECT_EXACT(float, gelu_brief, {-kInf, -0.0}, {3e38, 3e38});
  EXPECT_EXACT(float, gelu_tanh_brief, {-13.24, -0.0}, {10.5, 10.5}, {20.625, 20.625});
}

}  // namespace
}  // namespace lanewise::testing
