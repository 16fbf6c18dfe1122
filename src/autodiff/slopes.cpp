#include "autodiff/slopes.h"

#include <limits>
#include <numbers>

#include "trace/trace.h"

namespace lanewise {
namespace {

/// sigmoid(x) and its slope, both from the small side, where neither cancels.
struct Logistic {
  Value value;
  Value slope;

  explicit Logistic(Value x) {
    const Value small = call(Function::sigmoid, where(x > 0, -x, x));
    value = where(x > 0, 1 - small, small);
    slope = small * (1 - small);
  }
};

/// Far out a gate's slope is exactly zero, and must not meet an infinite x.
constexpr double kFar = 1e4;

Value within_tails(Value x) { return call(Function::clamp, x, -kFar, kFar); }

Value silu_slope(Value x) {
  const Logistic gate(x);
  return fma(x, gate.slope, gate.value);
}

Value gelu_slope(Value x) {
  constexpr double kRootHalf = std::numbers::sqrt2 / 2;
  const Value density = exp(-0.5 * x * x) * (kRootHalf * std::numbers::inv_sqrtpi);
  return fma(x, density, fma(erf(x * kRootHalf), 0.5, 0.5));
}

Value gelu_tanh_slope(Value x) {
  constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = 0.044715 * kLinear;
  const Logistic gate(x * fma(x * x, kCubic, kLinear));
  return fma(x * fma(x * x, 3 * kCubic, kLinear), gate.slope, gate.value);
}

/// With e = exp(x) and n = e (e + 2), the gate is n / (n + 2).
Value mish_slope(Value x) {
  constexpr double kOpen = 40;  // The gate is 1 from here on, and n is still finite.
  x = call(Function::clamp, x, -kFar, kOpen);
  const Value e = exp(x);
  const Value n = e * (e + 2);
  return fma(4 * x, (e / (n + 2)) * ((e + 1) / (n + 2)), n / (n + 2));
}

/// As in PyTorch, x^0 has no slope in x, and 0^y none in y unless y is negative.
Shares through_pow(Value g, Value power, Value x, Value y) {
  // Only where 1 / x is not finite, so that elsewhere the slope's own slope in y is right.
  const Value is_flat = (y == 0) & !(abs(x) >= std::numeric_limits<float>::min());
  return {g * (y * pow(x, where(is_flat, 0, y - 1))),
          g * (power * log(where((x == 0) & (y >= 0), 1, x)))};
}

/// For an x that gives way to a bound where it is `beyond` it.
Shares split(Value g, Value beyond, Value equal, Tie tie) {
  if (tie == Tie::Bound) beyond = beyond | equal;
  if (tie == Tie::Both) g = where(equal, 0.5 * g, g);
  return {where(beyond, 0, g), where(tie == Tie::Both ? beyond | equal : beyond, g, 0)};
}

Shares through_clamp(Value g, Value x, Value low, Value high, Tie tie) {
  const Shares first = split(g, (x > high) | (low > high), x == high, tie);
  const Shares second = split(first[0], x < low, x == low, tie);
  return {second[0], second[1], first[1]};
}

Shares through_call(Function function, Value g, Value y, const Shares& in, Tie tie) {
  const auto [x, b, c] = in;
  switch (function) {
    case Function::maximum: return split(g, x < b, x == b, tie);
    case Function::minimum: return split(g, x > b, x == b, tie);
    case Function::clamp: return through_clamp(g, x, b, c, tie == Tie::Bound ? tie : Tie::X);
    case Function::threshold: return {where(x <= b, 0, g), {}, where(x <= b, g, 0)};
    case Function::leaky_relu: return {where(x > 0, g, g * b), where(x > 0, 0, g * x)};
    case Function::hardshrink: return {where(abs(x) <= abs(b), 0, g)};
    case Function::hardsigmoid: return {where(abs(x) >= 3, 0, g * (1.0 / 6))};
    case Function::hardswish:
      return {where(x <= -3, 0, where(x >= 3, g, g * fma(x, 1.0 / 3, 0.5)))};
    case Function::exp: return {g * y};
    case Function::expm1: return {g * exp(x)};
    case Function::log: return {g / x};
    case Function::exp2: return {g * (y * std::numbers::ln2)};
    case Function::log2: return {g * std::numbers::log2e / x};
    case Function::log1p: return {g / (1 + x)};
    case Function::pow: return through_pow(g, y, x, b);
    case Function::sin: return {g * cos(x)};
    case Function::cos: return {g * -sin(x)};
    case Function::softplus: return {g * Logistic(x).value};
    case Function::mish: return {g * mish_slope(x)};
    case Function::erf: return {g * (exp(-x * x) * (2 * std::numbers::inv_sqrtpi))};
    case Function::tanh:
    case Function::tanh_brief: return {g * (4 * Logistic(x + x).slope)};
    case Function::sigmoid:
    case Function::sigmoid_brief: return {g * Logistic(x).slope};
    case Function::silu:
    case Function::silu_brief: return {g * silu_slope(within_tails(x))};
    case Function::gelu:
    case Function::gelu_brief: return {g * gelu_slope(within_tails(x))};
    case Function::gelu_tanh:
    case Function::gelu_tanh_brief: return {g * gelu_tanh_slope(within_tails(x))};
    default: fail<TypeError>("uses a function that has no derivative");
  }
}

/// A rounding passes the gradient on. Saturation is a clamp.
Value through_cast(Value g, Value x, CastSpec spec) {
  return spec.saturate ? where(abs(x) > largest_value(spec.to), 0, g) : g;
}

}  // namespace

Shares through(Id id, Value g) {
  const Trace& trace = Trace::current();
  const Node node = trace.graph[id];
  if (node.op == Op::Bitcast) return {g};
  Shares in;
  for (size_t k = 0; k < in.size(); ++k)
    in[k] = node.in[k] == kNone ? Value() : value_of(node.in[k]);
  const auto [a, b, c] = in;
  switch (node.op) {
    case Op::Add: return {g, g};
    case Op::Sub: return {g, -g};
    case Op::Mul: return {g * b, g * a};
    case Op::Div: return {g / b, -(g / b) * value_of(id)};
    case Op::Fma: return {g * b, g * a, g};
    case Op::Sqrt: return {g / (2 * value_of(id))};
    case Op::Neg: return {-g};
    case Op::Abs: return {g * sign(a)};
    case Op::Select: return {Value(), where(a, g, 0), where(a, 0, g)};
    case Op::Cast: return {through_cast(g, a, cast_spec(trace.graph, node))};
    case Op::Call:
      return through_call(static_cast<Function>(node.imm), g, value_of(id), in,
                          static_cast<Tie>(node.imm >> kTieShift));
    case Op::Convert: return {g};
    default: fail<TypeError>("uses an operation that has no derivative");
  }
}

}  // namespace lanewise
