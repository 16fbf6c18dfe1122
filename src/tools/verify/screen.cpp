// Finds, in plain doubles, the few results of a run that the validator has to see.
#include <bit>
#include <limits>

#include "core/enums.h"
#include "tools/verify/functions.h"

namespace lanewise::verify {
namespace {

constexpr double kSmallestNormal = std::numeric_limits<float>::min();
constexpr double kLargest = std::numeric_limits<float>::max();

uint32_t binade_of(float x) { return std::bit_cast<uint32_t>(x) >> 23; }

/// The power of two at or below a normal double.
double binade_start(double magnitude) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(magnitude) >> 52 << 52);
}

/// The place of the largest of some quotients.
struct Largest {
  double quotient = 0;
  size_t index = 0;

  void add(size_t at, double dividend, double divisor) {
    if (dividend > quotient * divisor) *this = {dividend / divisor, at};
  }
};

template <class Exact>
std::optional<Screening> screen(const float* x, const float* results, size_t count, bool fades,
                                Exact exact_of) {
  Largest ulps;
  Largest relative;
  size_t inexact = 0;
  uint64_t out_of_range = 0;
  uint64_t subnormal = 0;
  uint64_t nan = 0;
  for (size_t i = 0; i < count; ++i) {
    const double exact = exact_of(x[i]);
    const double result = results[i];
    const double magnitude = std::abs(exact);
    const bool in_range = magnitude <= kLargest;
    const bool is_rounded = std::isnan(exact)
                                ? std::isnan(result)
                                : std::bit_cast<uint32_t>(results[i]) ==
                                      std::bit_cast<uint32_t>(static_cast<float>(exact));
    if (!is_rounded) {
      if (!in_range || !std::isfinite(result)) return {};
      inexact = i;
    }
    if (in_range && !(fades && x[i] < -1 && fades_out(result, exact))) {
      const double unit = std::max(magnitude, kSmallestNormal);
      ulps.add(i, std::abs(result - exact), binade_start(unit));
      relative.add(i, std::abs(result - exact), unit);
    }

    if (std::isnan(x[i])) {
      ++nan;
    } else if (!in_range || std::isinf(x[i])) {
      ++out_of_range;
    } else if (std::fpclassify(x[i]) == FP_SUBNORMAL ||
               (exact != 0 && magnitude < kSmallestNormal)) {
      ++subnormal;
    }
  }
  // -1, where a bound changes, can only be at an end.
  return Screening{{nan, out_of_range, subnormal, count - nan - out_of_range - subnormal},
                   {0, count - 1, inexact, ulps.index, relative.index}};
}

}  // namespace

Screen float32_screen(const Call& call) {
  check_enum(call.function, kFunctionCount, "function");
  const auto exact = [function = call.function, a = static_cast<float>(call.a),
                      b = static_cast<float>(call.b)](float x) {
    return exact_value(function, x, a, b);
  };
  const bool fades = may_fade(call.function);
  return [=](const Batch& run) -> std::optional<Screening> {
    const auto* x = static_cast<const float*>(run.x);
    const auto* results = static_cast<const float*>(run.results);
    const float first = x[0];
    const float last = x[run.count - 1];
    if (binade_of(first) != binade_of(last)) return {};

    // A staircase may meet x at both ends of a run.
    if (call.function == Function::Trunc) return screen(x, results, run.count, fades, exact);

    // In its tails and near zero a function is, to double precision, a constant, x or x / 2. It
    // approaches these monotonically, so what holds at both ends of a run holds between them.
    const double at_first = exact(first);
    const double at_last = exact(last);
    if (std::bit_cast<uint64_t>(at_first) == std::bit_cast<uint64_t>(at_last)) {
      return screen(x, results, run.count, fades, [=](float) { return at_first; });
    }
    for (const double slope : {1.0, 0.5}) {
      if (first == 0 || last == 0 || at_first != slope * first || at_last != slope * last) continue;
      return screen(x, results, run.count, fades, [=](float input) { return slope * input; });
    }
    return screen(x, results, run.count, fades, exact);
  };
}

}  // namespace lanewise::verify
