// The registry's rows for the element-wise functions of value.h, and their forms on tensors.
#include "lanewise/functions.h"
#include "lanewise/select.h"
#include "ops/registry.h"

namespace lanewise {

std::vector<ops::Operation> ops::arithmetic() {
  using enum Parameter::Kind;
  const auto unary = formula<1, Value (*)(Value)>;
  const auto binary = formula<2, Value (*)(Value, Value)>;
  const auto ternary = formula<3, Value (*)(Value, Value, Value)>;
  const Parameter x{"x", TensorOrNumber};
  const Parameter a{"a", TensorOrNumber};
  const Parameter b{"b", TensorOrNumber};
  return {
      {.name = "where",
       .doc = "a where the bool condition holds, and b elsewhere. All three broadcast.",
       .parameters = {{"condition", TensorOrNumber, {}, "bool"}, a, b},
       .formula = ternary(where),
       .codes = Codes::Read},
      {"min",
       "The smaller of two: NaN if either is NaN, and a if they are equal.",
       {a, b},
       binary(min)},
      {"max",
       "The larger of two: NaN if either is NaN, and a if they are equal.",
       {a, b},
       binary(max)},
      {"fma", "a * b + c, rounded once.", {a, b, {"c", TensorOrNumber}}, ternary(fma)},
      {"lerp",
       "From start at weight 0 to end at weight 1, exact at both.",
       {{"start", TensorOrNumber}, {"end", TensorOrNumber}, {"weight", TensorOrNumber, {}, 0.5}},
       ternary(lerp)},
      {"sign", "-1, 0 or 1; NaN for NaN.", {x}, unary(sign)},
      {"copysign", "|x| with the sign of other.", {x, {"other", TensorOrNumber}}, binary(copysign)},
      {"sqrt", "The square root, correctly rounded.", {x}, unary(sqrt)},
      {"rsqrt", "1 / sqrt(x).", {x}, unary(rsqrt)},
      {"exp", "e to the power x.", {x}, unary(exp)},
      {"exp2", "2 to the power x.", {x}, unary(exp2)},
      {"expm1", "exp(x) - 1, accurate near zero.", {x}, unary(expm1)},
      {"log", "The natural logarithm.", {x}, unary(log)},
      {"log2", "The logarithm to base 2.", {x}, unary(log2)},
      {"log1p", "log(1 + x), accurate near zero.", {x}, unary(log1p)},
      {"pow", "x to the power exponent.", {x, {"exponent", TensorOrNumber}}, binary(pow)},
      {"sin", "The sine of an angle in radians.", {x}, unary(sin)},
      {"cos", "The cosine of an angle in radians.", {x}, unary(cos)},
      {"erf", "The error function.", {x}, unary(erf)},
      {"isnan", "Whether x is NaN.", {x}, unary(isnan)},
      {"isinf", "Whether x is infinite.", {x}, unary(isinf)},
      {"isfinite", "Whether x is neither infinite nor NaN.", {x}, unary(isfinite)},
      {"nan_to_num",
       "Replaces NaN and the infinities, which by default become the ends of the dtype's range.",
       {x, {"nan", Scalar, 0.0}, {"posinf", Scalar, kNoValue}, {"neginf", Scalar, kNoValue}},
       formula<4, Value (*)(Value, Value, Value, Value)>(nan_to_num)},
      {"round", "The nearest integer, ties to even, in x's dtype.", {x}, unary(round)},
      {"floor", "The largest integer not above x, in x's dtype.", {x}, unary(floor)},
      {"ceil", "The smallest integer not below x, in x's dtype.", {x}, unary(ceil)},
      {"trunc", "The nearest integer toward zero, in x's dtype.", {x}, unary(trunc)},
  };
}

const Kernel& detail::built_in_kernel(std::string_view name) {
  return ops::find(name).with().kernel();
}

Results where(Tensors condition, const Argument& a, const Argument& b, const Options& options) {
  static const Kernel& run = detail::built_in_kernel("where");
  return run({condition, a, b}, options);
}

Results nan_to_num(Tensors x, const Argument& nan, const Argument& posinf, const Argument& neginf,
                   const Options& options) {
  static const Kernel& run = detail::built_in_kernel("nan_to_num");
  return run({x, nan, posinf, neginf}, options);
}

LANEWISE_ON_X(sign)
LANEWISE_ON_X(sqrt)
LANEWISE_ON_X(rsqrt)
LANEWISE_ON_X(exp)
LANEWISE_ON_X(exp2)
LANEWISE_ON_X(expm1)
LANEWISE_ON_X(log)
LANEWISE_ON_X(log2)
LANEWISE_ON_X(log1p)
LANEWISE_ON_X(sin)
LANEWISE_ON_X(cos)
LANEWISE_ON_X(erf)
LANEWISE_ON_X(isnan)
LANEWISE_ON_X(isinf)
LANEWISE_ON_X(isfinite)
LANEWISE_ON_X(round)
LANEWISE_ON_X(floor)
LANEWISE_ON_X(ceil)
LANEWISE_ON_X(trunc)

}  // namespace lanewise
