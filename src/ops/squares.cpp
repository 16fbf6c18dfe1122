#include "ops/squares.h"

#include "trace/trace.h"

namespace lanewise {

SquareSums sum_squares(Value x, Over over) {
  x = cast(x, accumulator());
  return {sum(call(Function::small_square, x), over), sum(call(Function::middle_square, x), over),
          sum(call(Function::large_square, x), over)};
}

Value root_of(const SquareSums& sums) {
  const auto [small, middle, large] = sums;
  const double scale = square_classes(size_of(middle.dtype())).scale;
  const auto with_lesser = [&](Value greater, Value lesser) {
    return sqrt(greater + lesser * (1 / scale) * (1 / scale));
  };
  return where(large != 0, with_lesser(large, middle) * scale,
               where(middle != 0, with_lesser(middle, small), sqrt(small) * (1 / scale)));
}

}  // namespace lanewise
