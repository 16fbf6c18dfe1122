// Checks every conversion against a reference in long double, which holds each source exactly.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <type_traits>
#include <vector>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#include "math/format.h"
#include "plain.h"

namespace lanewise::testing {
namespace {

#include "math/cast-inl.h"
#include "math/noise-inl.h"

using Real = long double;
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();

struct Layout {
  int mantissa;
  Real smallest, largest;
  bool infinity, negative_zero;
};

Layout layout(DType type) {
  switch (type) {
    case DType::Float8E4M3FN: return {3, 0x1p-9, 448, false, true};
    case DType::Float8E5M2: return {2, 0x1p-16, 57344, true, true};
    case DType::Float8E4M3FNUZ: return {3, 0x1p-10, 240, false, false};
    case DType::Float8E5M2FNUZ: return {2, 0x1p-17, 57344, false, false};
    case DType::Float8E8M0FNU: return {0, 0x1p-127, 0x1p127, false, false};
    case DType::Float4E2M1FN: return {1, 0.5, 6, false, true};
    case DType::Float16: return {10, 0x1p-24, 65504, true, true};
    case DType::BFloat16: return {7, 0x1p-133, 0x1.FEp127, true, true};
    case DType::Float32: return {23, 0x1p-149, 0x1.FFFFFEp127, true, true};
    default: return {52, 0x1p-1074L, 0x1.FFFFFFFFFFFFFp1023, true, true};
  }
}

int width(DType type) { return type == DType::Float4E2M1FN ? 4 : 8 * size_of(type); }
uint64_t low_bits(uint64_t x, int count) { return count < 64 ? x % (uint64_t{1} << count) : x; }

Real decode(uint64_t bits, DType type) {
  if (type == DType::Bool) return bits != 0;
  if (type == DType::Float8E8M0FNU) return bits == 255 ? kNan : std::ldexp(1.0L, int(bits) - 127);
  const bool negative = bits >> (width(type) - 1);
  if (!is_float(type))
    return bits - (is_signed(type) && negative ? std::ldexp(1.0L, width(type)) : 0);
  const Layout f = layout(type);
  const uint64_t mantissa = low_bits(bits, f.mantissa);
  const int exponent = low_bits(bits, width(type) - 1) >> f.mantissa;
  Real x = f.smallest * mantissa;
  if (exponent > 0) x = std::ldexp(x + f.smallest * (uint64_t{1} << f.mantissa), exponent - 1);
  if (x > f.largest) x = f.infinity && mantissa == 0 ? kInfinity : kNan;
  if (x == 0 && negative && !f.negative_zero) return kNan;
  return negative ? -x : x;
}

Real spacing(Real x, DType type) {
  if (!is_float(type) || x == 0) return 1;
  const Layout f = layout(type);
  return std::max(f.smallest, std::ldexp(1.0L, std::ilogb(x) - f.mantissa));
}

/// floor(fraction * 2^32) of a finite value.
uint32_t fraction_bits(Real x, DType type) {
  const Real units = std::fabs(x) / spacing(x, type);
  return static_cast<uint32_t>((units - std::floor(units)) * 0x1p32L);
}

bool truncates(Real x, Rounding rounding) {
  return rounding == Rounding::TowardZero || rounding == (x < 0 ? Rounding::Up : Rounding::Down);
}

Real round_finite(Real x, CastSpec spec, uint32_t noise) {
  const Real step = spacing(x, spec.to), units = std::fabs(x) / step;
  Real whole = std::floor(units);
  if (spec.rounding == Rounding::NearestEven) {
    whole = std::rint(units);
  } else if (spec.rounding == Rounding::Stochastic) {
    whole += (uint64_t{fraction_bits(x, spec.to)} + noise) >> 32;
  } else if (!truncates(x, spec.rounding)) {
    whole += whole < units;
  }
  return std::copysign(whole * step, x);
}

Real reference(Real x, CastSpec spec, uint32_t noise) {
  if (spec.to == DType::Bool) return x != 0;
  const Real y = std::isfinite(x) ? round_finite(x, spec, noise) : x;
  if (is_float(spec.to)) {
    const Layout f = layout(spec.to);
    if (spec.to == DType::Float8E8M0FNU && x < f.smallest) return x < 0 ? kNan : f.smallest;
    if (spec.to == DType::Float4E2M1FN) return std::isnan(y) ? 0 : std::clamp<Real>(y, -6, 6);
    if (y == 0 && !f.negative_zero) return 0;
    if (!(std::fabs(y) > f.largest)) return y;
    const bool finite = spec.saturate || (std::isfinite(x) && truncates(x, spec.rounding));
    return std::copysign(finite ? f.largest : f.infinity ? kInfinity : kNan, x);
  }
  if (std::isnan(y) || y == 0) return 0;
  const Real count = std::ldexp(1.0L, width(spec.to));
  const Real lowest = is_signed(spec.to) ? -count / 2 : 0;
  if (is_float(spec.from) || spec.saturate) return std::clamp(y, lowest, lowest + count - 1);
  const uint64_t wrapped = y < 0 ? -static_cast<uint64_t>(-y) : static_cast<uint64_t>(y);
  return decode(low_bits(wrapped, width(spec.to)), spec.to);
}

template <class From>
uint64_t cast_word(Plain<From> bits, CastSpec spec, Plain<uint32_t> noise) {
  return size_of(spec.to) == 8 ? cast_bits<uint64_t>(bits, spec, noise).raw
                               : cast_bits<uint32_t>(bits, spec, noise).raw;
}

uint64_t cast(uint64_t bits, CastSpec spec, uint32_t noise) {
  return size_of(spec.from) == 8 ? cast_word<uint64_t>(bits, spec, noise)
                                 : cast_word<uint32_t>(static_cast<uint32_t>(bits), spec, noise);
}

/// Every byte; for a wider type, the edges of binades, ties at every position, and their
/// neighbours.
std::vector<uint64_t> samples(DType type) {
  std::vector<uint64_t> all;
  std::mt19937_64 random(1);
  const auto add_around = [&](uint64_t bits) {
    const uint64_t negated = is_float(type) ? bits ^ uint64_t { 1 } << (width(type) - 1) : -bits;
    for (uint64_t x : {bits - 1, bits, bits + 1, negated - 1, negated, negated + 1}) {
      all.push_back(low_bits(x, width(type)));
    }
  };
  if (size_of(type) == 1) {
    for (uint64_t bits = 0; bits >> width(type) == 0; ++bits) all.push_back(bits);
  } else if (is_float(type)) {
    const int mantissa = layout(type).mantissa;
    const int exponents = 1 << (width(type) - 1 - mantissa);
    for (int e = 0; e < exponents; ++e) {
      const int distance = std::abs(e - exponents / 2);
      if (distance > 190 && distance < exponents / 2 - 2) continue;
      const uint64_t binade = uint64_t(e) << mantissa;
      add_around(binade);
      const int position = random() % mantissa;
      add_around(binade + (low_bits(random(), mantissa) >> position << position));
      if (distance > 32 && distance != 126) continue;
      for (int kept : {1, 2, 3, 4, 5, 8, 11, 24}) {
        if (kept < mantissa) add_around(binade - (uint64_t{1} << (mantissa - kept)));
      }
    }
    for (int position = 0; position < mantissa; ++position) add_around(uint64_t{1} << position);
  } else {
    for (int position = 0; position < width(type); ++position) {
      add_around(uint64_t{1} << position);
      for (int kept : {3, 4, 5, 9, 12, 25, 54, 64}) {
        add_around((low_bits(random(), kept) | 1) << position);
      }
    }
  }
  return all;
}

bool same(Real a, Real b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

template <class Cast>
void check_pair(DType from, DType to, const std::vector<uint64_t>& inputs, Cast cast) {
  for (uint64_t bits : inputs) {
    const Real x = decode(bits, from);
    // The two values of the noise between which the result changes.
    const uint32_t edge = std::isfinite(x) ? ~fraction_bits(x, to) : 0;
    for (int mode = 0; mode <= kRoundingCount; ++mode) {
      const Rounding rounding = mode < kRoundingCount ? Rounding(mode) : Rounding::Stochastic;
      const uint32_t noise = edge + (mode == kRoundingCount);
      for (bool saturate : {false, true}) {
        const CastSpec spec{from, to, rounding, saturate};
        const uint64_t result = cast(bits, spec, noise);
        const Real expected = reference(x, spec, noise);
        ASSERT_TRUE(result == low_bits(result, to == DType::Bool ? 1 : width(to)) &&
                    same(decode(result, to), expected))
            << name(from) << " " << std::hex << bits << " to " << name(to) << ", " << name(rounding)
            << (saturate ? ", saturating" : "") << ", noise " << noise << ": got bits " << result
            << ", expected the value " << expected;
      }
    }
  }
}

class CastMath : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (std::numeric_limits<Real>::digits < 64) GTEST_SKIP() << "long double is too narrow";
  }
  const DType from = DType(GetParam());
  const std::vector<uint64_t> inputs = samples(from);
};

TEST_P(CastMath, MatchesTheReference) {
  for (int to = 0; to < kDTypeCount; ++to) check_pair(from, DType(to), inputs, cast);
}

#ifdef __SSE2__
TEST_P(CastMath, IgnoresFlushing) {
  constexpr unsigned kFlushResultsAndOperands = 0x8040;
  // The volatile pointer keeps the arithmetic between the two changes of mode.
  const auto flushing_cast = [](uint64_t bits, CastSpec spec, uint32_t noise) {
    decltype(&cast) volatile opaque = cast;
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | kFlushResultsAndOperands);
    const uint64_t result = opaque(bits, spec, noise);
    _mm_setcsr(mode);
    return result;
  };
  std::vector<uint64_t> tiny = inputs;
  std::erase_if(tiny, [&](uint64_t bits) { return std::fabs(decode(bits, from)) > 0x1p-8; });
  for (int to = 0; to < kDTypeCount; ++to) check_pair(from, DType(to), tiny, flushing_cast);
}
#endif

TEST_P(CastMath, IsExactWhenNoValueChanges) {
  for (int to = 0; to < kDTypeCount; ++to) {
    const CastSpec spec{from, DType(to), Rounding::NearestEven, false};
    const bool unchanged = std::all_of(inputs.begin(), inputs.end(), [&](uint64_t bits) {
      const Real x = decode(bits, from);
      return same(x, reference(x, spec, 0));
    });
    EXPECT_EQ(is_exact(from, spec.to), unchanged) << name(spec.to);
  }
}

INSTANTIATE_TEST_SUITE_P(From, CastMath, ::testing::Range(0, kDTypeCount),
                         [](const auto& info) { return std::string(name(DType(info.param))); });

TEST(Noise, IsTheMurmurFinalizer) {
  // MurmurHash3 of no bytes is the finalizer of its seed; these are its hashes for 1 and ~0.
  EXPECT_EQ(mix<uint32_t>(-0x9E3779B9u, 1), 0x514E28B7u);
  EXPECT_EQ(mix<Plain<uint32_t>>(0u, ~0x9E3779B9u).raw, 0x81F16F39u);
}

}  // namespace
}  // namespace lanewise::testing
