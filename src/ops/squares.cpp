#include "ops/squares.h"

namespace lanewise {
namespace {

/// Magnitudes below and above these bounds are scaled up and down before they are squared, so that
/// no square is subnormal, and 2^40 of the largest do not overflow.
struct Classes {
  double small_below;
  double large_above;
  double scale;
};

Classes classes_of(DType type) {
  return type == DType::Float64 ? Classes{0x1p-480, 0x1p480, 0x1p600}
                                : Classes{0x1p-50, 0x1p40, 0x1p90};
}

}  // namespace

SquareSums sum_squares(Value x, Over over) {
  x = cast(x, accumulator());
  const auto [small_below, large_above, scale] = classes_of(x.dtype());
  const auto sum_of_squares = [&](Value term) { return sum(term * term, over); };
  // NaN is neither, and so of the middle class.
  const Value is_small = abs(x) < small_below;
  const Value is_large = abs(x) > large_above;
  return {sum_of_squares(where(is_small, x, 0) * scale),
          sum_of_squares(where(is_small | is_large, 0, x)),
          sum_of_squares(where(is_large, x, 0) * (1 / scale))};
}

Value root_of(const SquareSums& sums) {
  const auto [small, middle, large] = sums;
  const double scale = classes_of(middle.dtype()).scale;
  const auto with_lesser = [&](Value greater, Value lesser) {
    return sqrt(greater + lesser * (1 / scale) * (1 / scale));
  };
  return where(large != 0, with_lesser(large, middle) * scale,
               where(middle != 0, with_lesser(middle, small), sqrt(small) * (1 / scale)));
}

}  // namespace lanewise
