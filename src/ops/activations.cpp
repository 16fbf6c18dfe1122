// The activations: their formulas, their rows of the registry, and their forms for tensors.
#include "lanewise/activations.h"

#include "ir/machine_type.h"
#include "ops/bounds.h"
#include "ops/registry.h"

namespace lanewise {
namespace {

Value number(Value x) {
  if (x.dtype() == DType::Bool) refuse_dtype(x, "must be an integer or a float");
  return x;
}

/// Unsigned, so that the lowest integer has one too.
Value magnitude(Value x) {
  return cast(abs(cast(x, compute_type(x.dtype()))), word_type(x.dtype()));
}

/// `x` as the float that it and its parameter promote to.
Value real(Value x, Value parameter) {
  parameter.node();
  const Promoted type = float_type(common_type(x, parameter));
  return type.holding(operand(x, type));
}

/// gelu's choice: 0 for erf, and 1 for tanh.
int approximation(std::string_view word) {
  static const ops::Parameter& approximate = ops::find("gelu").parameters[1];
  return approximate.choice_of(word, "gelu");
}

Value gelu_by(Value x, int approximation) {
  return call(approximation == 0 ? Function::gelu : Function::gelu_tanh, x);
}

}  // namespace

// On a kernel's values. For floats most are one named node.

Value clamp(Value x, Value min, Value max) { return with_tie(Tie::X, bounded(x, min, max)); }

Value hardtanh(Value x, Value min_val, Value max_val) {
  // No integer type holds both a negative bound and one past int64.
  const bool alike = min_val.dtype() == max_val.dtype();
  const auto comparable = [&](Value bound) { return alike ? bound : cast(bound, DType::Float64); };
  require(!(comparable(min_val) > comparable(max_val)), min_val, "must not exceed max_val");
  return with_tie(Tie::Bound, bounded(number(x), min_val, max_val));
}

Value threshold(Value x, Value threshold, Value value) {
  const Promoted type = result_type(number(x), threshold, value);
  x = nearest(x, type);
  value = type.holding(operand(value, type));
  const Value limit = nearest(threshold, type);
  if (is_float(type.dtype)) return call(Function::threshold, x, limit, value);
  // A threshold below the type's range has been raised to its lowest value, which is above it.
  const Value raised = is_signed(threshold.dtype())
                           ? cast(threshold, DType::Int64) < cast(limit, DType::Int64, {}, true)
                           : Value(false);
  return where((x <= limit) & !raised, value, x);
}

Value relu(Value x) { return with_tie(Tie::Bound, bounded(number(x), 0, {})); }
Value relu6(Value x) { return with_tie(Tie::Bound, bounded(number(x), 0, 6)); }

Value leaky_relu(Value x, Value negative_slope) {
  negative_slope.node();
  return call(Function::leaky_relu, x, negative_slope);
}

Value hardshrink(Value x, Value lambd) {
  const Promoted type = result_type(number(x), lambd, lambd);
  if (is_float(type.dtype)) return call(Function::hardshrink, x, lambd);
  x = nearest(x, type);
  const Value size = magnitude(x);
  return type.holding(where(size <= nearest(magnitude(lambd), size), 0, x).node());
}

Value hardswish(Value x) { return call(Function::hardswish, x); }
Value hardsigmoid(Value x) { return call(Function::hardsigmoid, x); }
Value silu(Value x) { return call(Function::silu, x); }
Value sigmoid(Value x) { return call(Function::sigmoid, x); }
Value tanh(Value x) { return call(Function::tanh, x); }
Value gelu(Value x, std::string_view approximate) { return gelu_by(x, approximation(approximate)); }
Value mish(Value x) { return call(Function::mish, x); }
// NVIDIA's Vulkan driver flushes a subnormal tail if it is negated, though not in a product. So the
// sign is one that a compiler cannot fold.
Value logsigmoid(Value x) {
  x = real(x, 1);
  const Value sign = where(isnan(x), detach(x), -1);
  return call(Function::softplus, -x, 0) * sign;
}

Value softplus(Value x, Value beta, Value threshold) {
  constexpr int kLinear = 40;  // From here on the result is x, to the last bit.
  x = real(x, beta);
  const Value scaled = x * beta;
  // The tail would magnify the product's rounding up to 700 times.
  const Value smooth = call(Function::softplus, scaled, fma(x, beta, -scaled)) / beta;
  return where(scaled > min(threshold, kLinear), x, smooth);
}

Value elu(Value x, Value alpha) {
  x = real(x, alpha);
  // The branch that is not taken must not overflow, or its slope would be NaN.
  return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)));
}

std::vector<ops::Operation> ops::activations() {
  using enum Parameter::Kind;
  const auto unary = formula<1, Value (*)(Value)>;
  const auto binary = formula<2, Value (*)(Value, Value)>;
  const auto ternary = formula<3, Value (*)(Value, Value, Value)>;
  const Parameter x{"x", Tensor};
  std::vector<Operation> rows{
      {"clamp",
       "Raises to min, then lowers to max. The bounds may be tensors.",
       {x, {"min", TensorOrNumber, kNoValue, 0}, {"max", TensorOrNumber, kNoValue, 1}},
       ternary(clamp)},
      {"hardtanh",
       "clamp, but it refuses min_val > max_val.",
       {x, {"min_val", Scalar, -1}, {"max_val", Scalar, 1}},
       ternary(hardtanh)},
      {"threshold",
       "value where x <= threshold, and x elsewhere.",
       {x, {"threshold", Scalar, {}, 0}, {"value", Scalar, {}, 0}},
       ternary(threshold)},
      {.name = "relu",
       .doc = "max(x, 0)",
       .parameters = {x},
       .formula = unary(relu),
       .is_timed = true},
      {"relu6", "clamp(x, 0, 6)", {x}, unary(relu6)},
      {"leaky_relu",
       "x where x > 0, and x * negative_slope elsewhere.",
       {x, {"negative_slope", Scalar, 0.01}},
       binary(leaky_relu)},
      {"hardshrink",
       "0 where |x| <= |lambd|, and x elsewhere.",
       {x, {"lambd", Scalar, 0.5}},
       binary(hardshrink)},
      {"abs", "|x|. The lowest signed integer stays as it is.", {x}, unary(abs)},
      {.name = "hardswish",
       .doc = "x * hardsigmoid(x)",
       .parameters = {x},
       .formula = unary(hardswish),
       .is_timed = true},
      {"hardsigmoid", "clamp(x + 3, 0, 6) / 6", {x}, unary(hardsigmoid)},
      {.name = "silu",
       .doc = "x * sigmoid(x)",
       .parameters = {x},
       .formula = unary(silu),
       .is_timed = true},
      {.name = "gelu",
       .doc =
           "x * Phi(x), with Phi from erf if approximate is 'none', and from tanh if it is 'tanh'.",
       .parameters = {x, {"approximate", Word, "none", {}, {"none", "tanh"}}},
       .formula = [](auto in,
                     const Choices& choices) { return std::vector{gelu_by(in[0], choices[0])}; },
       .is_timed = true},
      {.name = "sigmoid",
       .doc = "1 / (1 + exp(-x))",
       .parameters = {x},
       .formula = unary(sigmoid),
       .range = Range{0, 1}},
      {.name = "tanh",
       .doc = "The hyperbolic tangent.",
       .parameters = {x},
       .formula = unary(tanh),
       .range = Range{-1, 1}},
      {"softplus",
       "log(1 + exp(beta * x)) / beta, or x where beta * x > threshold.",
       {x, {"beta", Scalar, 1.0}, {"threshold", Scalar, 20.0}},
       ternary(softplus)},
      {"elu",
       "x where x > 0, and alpha * (exp(x) - 1) elsewhere.",
       {x, {"alpha", Scalar, 1.0}},
       binary(elu)},
      {"mish", "x * tanh(softplus(x))", {x}, unary(mish)},
      {"logsigmoid", "log(sigmoid(x))", {x}, unary(logsigmoid)},
  };
  for (Operation& row : rows) {
    row.has_twin = true;
    row.codes = Codes::Kept;
  }
  return rows;
}

// On tensors, and in place.

#define LANEWISE_LIST(...) __VA_ARGS__
#define LANEWISE_ON_TENSORS(name, parameters, operands, choice)                  \
  OperandResults name(LANEWISE_LIST parameters, const OperandOptions& options) { \
    static const ops::Entry& entry = ops::find(#name);                           \
    const Operand all[] = {LANEWISE_LIST operands};                              \
    return entry.with({choice}).run(all, options);                               \
  }                                                                              \
  void name##_(LANEWISE_LIST parameters, const Options& options) {               \
    static const ops::Entry& entry = ops::find(#name);                           \
    const Operand all[] = {LANEWISE_LIST operands};                              \
    entry.with({choice}).run_in_place(all, options);                             \
  }
#define LANEWISE_OF_X(name) LANEWISE_ON_TENSORS(name, (const Operand& x), (x), 0)

using Given = const Argument&;
LANEWISE_ON_TENSORS(clamp, (const Operand& x, Given min, Given max), (x, min, max), 0)
LANEWISE_ON_TENSORS(hardtanh, (const Operand& x, Given min, Given max), (x, min, max), 0)
LANEWISE_ON_TENSORS(threshold, (const Operand& x, Given limit, Given value), (x, limit, value), 0)
LANEWISE_ON_TENSORS(leaky_relu, (const Operand& x, Given slope), (x, slope), 0)
LANEWISE_ON_TENSORS(hardshrink, (const Operand& x, Given lambd), (x, lambd), 0)
LANEWISE_ON_TENSORS(gelu, (const Operand& x, std::string_view word), (x), approximation(word))
LANEWISE_ON_TENSORS(softplus, (const Operand& x, Given beta, Given limit), (x, beta, limit), 0)
LANEWISE_ON_TENSORS(elu, (const Operand& x, Given alpha), (x, alpha), 0)
LANEWISE_OF_X(relu)
LANEWISE_OF_X(relu6)
LANEWISE_OF_X(abs)
LANEWISE_OF_X(hardswish)
LANEWISE_OF_X(hardsigmoid)
LANEWISE_OF_X(silu)
LANEWISE_OF_X(sigmoid)
LANEWISE_OF_X(tanh)
LANEWISE_OF_X(mish)
LANEWISE_OF_X(logsigmoid)

}  // namespace lanewise
