#include "autodiff/slopes.h"

#include <cmath>
#include <numbers>
#include <optional>

#include "ir/convert.h"
#include "ir/machine_type.h"
#include "trace/trace.h"

namespace lanewise {
namespace {

/// The imm of a multiplication by one that stops gradients. Back ends see a plain product.
constexpr uint64_t kDetached = 1;

/// A node's gradient, as it passes to each of its operands.
using Shares = std::array<Value, 3>;

Value value_of(Id node) {
  Graph& graph = current_graph();
  const DType type = compute_type(graph[node].type);
  return {convert(graph, node, type), type, Value::Strength::Tensor};
}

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
Value within_tails(Value x) {
  constexpr double kFar = 1e4;
  return call(Function::clamp, x, -kFar, kFar);
}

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
  if (!spec.saturate) return g;
  const FloatFormat format = float_format(spec.to);
  const uint64_t unit = format.min_normal_code();
  const double largest = std::ldexp(static_cast<double>(unit + format.largest_code() % unit),
                                    format.max_exponent() - format.mantissa_bits);
  return where(abs(x) > largest, 0, g);
}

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
    default: return {g};
  }
}

/// For each node that varies with a source, the float type of what it holds. That differs from the
/// node's own type only where `where` chooses among narrow floats as words.
std::vector<std::optional<DType>> held_floats(const Graph& graph, std::span<const Id> sources) {
  std::vector<std::optional<DType>> held(graph.size());
  for (const Id source : sources) {
    if (is_float(graph[source].type)) held[source] = graph[source].type;
  }
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (is_reduction(node.op) || is_detached(node)) continue;
    for (const Id in : node.in) {
      if (in == kNone || !held[in]) continue;
      const DType type = *held[in];
      if (node.op == Op::Bitcast) {
        if (is_narrow(type) && (node.type == type || node.type == DType::UInt32)) held[id] = type;
      } else if (node.op == Op::Select) {
        held[id] = type;
      } else if (is_float(node.type) && is_float(graph[in].type)) {
        held[id] = node.type;
      }
    }
  }
  return held;
}

}  // namespace

Value detach(Value x) {
  const Id node = x.node();
  if (!is_float(x.dtype())) return x;
  Graph& graph = current_graph();
  const DType type = graph[node].type;
  const Id one = convert(graph, Value(1.0).node(), type);
  return Promoted(x).holding(graph.add({Op::Mul, type, {node, one, kNone}, kDetached}));
}

Value as_bits_of(Value x, Value bits) {
  Trace::current().reinterpreted.emplace_back(x.node(), bits.node());
  return bits;
}

bool is_detached(const Node& node) { return node.op == Op::Mul && node.imm == kDetached; }

std::vector<bool> varying_with(const Graph& graph, std::span<const Id> sources) {
  std::vector<bool> varies;
  for (const std::optional<DType>& type : held_floats(graph, sources)) {
    varies.push_back(type.has_value());
  }
  return varies;
}

std::vector<Value> gradients(std::span<const Value> results, std::span<const Value> seeds,
                             std::span<const Value> inputs) {
  const Graph& graph = current_graph();
  std::vector<Id> sources;
  for (const Value& input : inputs) sources.push_back(narrowest(graph, input.node()));
  const std::vector<std::optional<DType>> held = held_floats(graph, sources);

  // Gradients stay in the compute type, like the values between two steps of a chain.
  std::vector<Value> sums(held.size());
  const auto add = [&](Id id, Value share) {
    if (id == kNone || !share.present()) return;
    const std::optional<DType> type = held[id];
    if (!type) return;
    share = value_of(cast(share, compute_type(*type)).node());
    sums[id] = sums[id].present() ? sums[id] + share : share;
  };
  for (size_t k = 0; k < results.size(); ++k) add(results[k].node(), seeds[k]);
  for (Id id = static_cast<Id>(sums.size()) - 1; id >= 0; --id) {
    if (!sums[id].present() || is_leaf(graph[id].op)) continue;
    const Shares shares = through(id, sums[id]);
    for (size_t k = 0; k < shares.size(); ++k) add(graph[id].in[k], shares[k]);
  }
  std::vector<Value> found;
  found.reserve(sources.size());
  for (const Id source : sources) found.push_back(sums[source]);
  return found;
}

}  // namespace lanewise
