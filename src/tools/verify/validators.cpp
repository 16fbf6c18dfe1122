// Measures of error, and the bounds that lanewise promises.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "tools/verify/format.h"
#include "tools/verify/functions.h"

namespace lanewise::verify {
namespace {

/// What counts as an error of 1 at this value.
Real unit_of(Metric metric, Real exact, DType type) {
  const Limits& limits = limits_of(type);
  const Real magnitude = std::max(std::abs(exact), limits.smallest_normal);
  if (metric == Metric::Relative) return magnitude;
  if (metric == Metric::Absolute || !is_float(type)) return 1;
  const int binade = std::ilogb(static_cast<double>(std::min(magnitude, limits.largest)));
  const double power = std::ldexp(1.0, binade);
  const Real start = power > magnitude ? power / 2 : power;  // The conversion may have rounded up.
  return start / (Bits{1} << format_of(type).mantissa_bits);
}

bool is_finite(Element element) {
  const Format& format = format_of(element.type);
  return !format.is_nan(element.bits) && !format.is_infinite(element.bits);
}

bool same(Element a, Element b) { return canonical_bits(a) == canonical_bits(b); }

Validator within(Metric metric, double bound) {
  if (!(bound >= 0)) {
    throw std::invalid_argument("validator: the bound is " + std::to_string(bound) +
                                ", but must be zero or more");
  }
  return [=](const Sample&, Element result, const Expected& expected) -> Verdict {
    const Limits& limits = limits_of(result.type);
    const bool in_range = limits.lowest <= expected.exact && expected.exact <= limits.largest;
    if (!in_range && same(result, expected.rounded)) return {true, metric, 0};
    if (!is_finite(result) || !std::isfinite(expected.exact)) return {false, metric, INFINITY};
    const Real error =
        std::abs(value_of(result) - expected.exact) / unit_of(metric, expected.exact, result.type);
    return {error <= bound, metric, static_cast<double>(error)};
  };
}

}  // namespace

Validator equal_bits() {
  return [](const Sample&, Element result, const Expected& expected) {
    return Verdict{same(result, expected.rounded)};
  };
}

Validator within_ulp(double bound) { return within(Metric::Ulp, bound); }
Validator within_absolute(double bound) { return within(Metric::Absolute, bound); }
Validator within_relative(double bound) { return within(Metric::Relative, bound); }

Validator documented_bound(Function function, DType type) {
  const double ulps = ulp_bound(function, type);
  if (ulps == 0) return equal_bits();

  Validator body = within_ulp(ulps);
  if (!may_fade(function)) return body;
  const bool is_gelu = function == Function::Gelu || function == Function::GeluTanh;
  const Validator tail = is_gelu && size_of(type) >= 4
                             ? within_relative(type == DType::Float32 ? 0x1p-15 : 1e-12)
                             : body;
  return [=](const Sample& sample, Element result, const Expected& expected) {
    if (!(value_of(sample.x) < -1)) return body(sample, result, expected);
    if (fades_out(value_of(result), expected.exact)) return Verdict{true, Metric::Ulp};
    return tail(sample, result, expected);
  };
}

}  // namespace lanewise::verify
