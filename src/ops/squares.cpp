#include "ops/squares.h"

namespace lanewise {
namespace {

/// No square is subnormal, and 2^40 of the largest do not overflow.
struct Classes {
  double small_below;
  double large_above;
  double scale;
};

constexpr Classes classes_for(DType type) {
  return type == DType::Float64 ? Classes{0x1p-480, 0x1p480, 0x1p600}
                                : Classes{0x1p-50, 0x1p40, 0x1p90};
}

}  // namespace

SquareSums sum_squares(Value x, Over over) {
  const auto [small_below, large_above, scale] = classes_for(accumulator());
  const Value size = abs(cast(x, accumulator()));
  const Value is_small = size < small_below;
  const Value is_large = size > large_above;
  const Value scaled =
      size * where(is_small, scale, where(is_large, cast(1 / scale, size.dtype()), 1));
  const Value square = scaled * scaled;
  return {sum(where(is_small, square, 0), over), sum(where(is_small | is_large, 0, square), over),
          sum(where(is_large, square, 0), over)};
}

Value root_of(const SquareSums& sums) {
  const auto [small, middle, large] = sums;
  const double scale = classes_for(middle.dtype()).scale;
  const auto with_lesser = [&](Value greater, Value lesser) {
    return sqrt(greater + lesser * (1 / scale) * (1 / scale));
  };
  return where(large != 0, with_lesser(large, middle) * scale,
               where(middle != 0, with_lesser(middle, small), sqrt(small) * (1 / scale)));
}

}  // namespace lanewise
