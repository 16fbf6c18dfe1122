// Decides which primitives of a graph need a correction, and which one.
#include <cmath>

#include "codegen/exact.h"
#include "codegen/flaws.h"
#include "ir/lower.h"

namespace lanewise {
namespace traced {
namespace {

/// What is known of a primitive's operands. The two claims about named functions are held to the
/// CPU's bits, for every float32, by the pinned digests.
enum class Context : uint8_t {
  Anything,
  /// In a named function, where an fma neither overflows nor magnifies a subnormal.
  Function,
  /// The same, and whatever is subnormal here is later lost beside a constant.
  Absorbed,
};

/// A constant beside which no subnormal counts.
bool is_sizable(const Graph& graph, Id id) {
  const Node& node = graph[id];
  if (node.op != Op::Constant) return false;
  return std::abs(node.type == DType::Float64 ? from_bits<double>(node.imm)
                                              : from_bits<float>(node.imm)) >= 0x1p-64;
}

template <class T>
Id corrected_fma(Traced<T> a, Traced<T> b, Traced<T> c, FloatFlaws flaws, Context context) {
  const Exact<T> exact(!flaws.is_inexact(Op::Fma));
  if (context == Context::Anything && flaws.is_inexact(Op::Fma)) {
    return exact.multiply_add(a, b, c).id;
  }
  const Traced<T> fast = exact.moderate_fma(a, b, c);
  if (context == Context::Absorbed) return fast.id;
  Mask is_risky = abs(fast) < Exact<T>::kSmall * T(0x1p32);
  if (context == Context::Anything) {
    for (const Traced<T>& x : {a, b, c}) is_risky = is_risky | Exact<T>::is_subnormal(x);
  }
  return seldom(is_risky, exact.multiply_add(a, b, c), fast).id;
}

template <class T>
Id corrected_comparison(Op op, Traced<T> a, Traced<T> b) {
  const Graph& graph = Target::graph();
  const bool is_left = graph[a.id].op == Op::Constant;
  const Id bound = is_left ? a.id : b.id;
  const T value = from_bits<T>(graph[bound].imm);
  if (op == Op::Lt && graph[bound].op == Op::Constant && value == 0) {
    return (is_left ? Exact<T>::is_positive(b) : Exact<T>::is_negative(a)).id;
  }
  if (!is_sizable(graph, bound)) return Exact<T>::compare(op, a, b).id;
  if (op == Op::Eq || op == Op::Ne) return kNone;

  // A driver makes `x < c ? x : c` a minimum, which flushes x. Against c's neighbour it cannot.
  constexpr T kInfinity = std::numeric_limits<T>::infinity();
  const T neighbour = std::nextafter(value, (op == Op::Lt) == is_left ? kInfinity : -kInfinity);
  if (neighbour == value) return Exact<T>::compare(op, a, b).id;
  (is_left ? a : b) = neighbour;
  return Mask::make(op == Op::Lt ? Op::Le : Op::Lt, a.id, b.id).id;
}

/// kNone if the device gets this primitive right.
template <class T>
Id corrected(const Node& node, FloatFlaws flaws, Context context) {
  using F = Traced<T>;
  constexpr T kSmall = Exact<T>::kSmall;
  const Exact<T> exact(!flaws.is_inexact(Op::Fma));
  const auto operand = [&](int k) { return F::of(node.in[node.in[k] == kNone ? 0 : k]); };
  const F a = operand(0);
  const F b = operand(1);
  const bool has_sizable = is_sizable(Target::graph(), a.id) || is_sizable(Target::graph(), b.id);
  const auto flushes = [&](Op op) { return flaws.flushes(op) && context != Context::Absorbed; };
  switch (node.op) {
    case Op::Add:
    case Op::Sub:
      if (!flushes(Op::Add) || has_sizable) return kNone;
      return seldom((abs(a) < kSmall) & (abs(b) < kSmall),
                    Exact<T>::add_small(a, node.op == Op::Add ? b : -b),
                    F::make(node.op, a.id, b.id))
          .id;
    case Op::Mul:
      return flushes(Op::Mul) ? seldom(!(abs(a * b) >= kSmall), exact.multiply(a, b), a * b).id
                              : kNone;
    case Op::Div: {
      if (!flaws.has(Op::Div)) return kNone;
      if (flaws.is_inexact(Op::Div)) return exact.divide(a, b).id;
      const Mask is_ordinary =
          (abs(a / b) >= kSmall) & (abs(a / b) <= std::numeric_limits<T>::max());
      return seldom(!is_ordinary, exact.divide(a, b), a / b).id;
    }
    case Op::Fma:
      return flaws.has(Op::Fma) ? corrected_fma(a, b, operand(2), flaws, context) : kNone;
    case Op::Sqrt: return flaws.has(Op::Sqrt) ? exact.square_root(a).id : kNone;
    case Op::Eq:
    case Op::Ne:
    case Op::Lt:
    case Op::Le:
      return flaws.has(Op::Lt) && a.id != b.id ? corrected_comparison(node.op, a, b) : kNone;
    default: return kNone;
  }
}

Id add_corrected(Graph& graph, const Node& node, const Flaws& flaws, Context context) {
  Id id = kNone;
  if (node.op >= Op::Add && node.op <= Op::Le) {
    const DType type = graph[node.in[0]].type;
    const Target target(graph);
    if (type == DType::Float32) id = corrected<float>(node, flaws.float32, context);
    if (type == DType::Float64) id = corrected<double>(node, flaws.float64, context);
  }
  return id != kNone ? id : graph.add(node);
}

std::vector<Context> contexts_in(const Graph& function, Id result) {
  std::vector<Context> contexts(function.size(), Context::Absorbed);
  contexts[result] = Context::Function;
  for (Id id = result; id >= 0; --id) {
    const Node& node = function[id];
    if (node.op == Op::Fma && is_sizable(function, node.in[2])) contexts[id] = Context::Absorbed;
    const bool is_linear = node.op == Op::Add || node.op == Op::Mul || node.op == Op::Fma;
    if (is_linear && contexts[id] == Context::Absorbed) continue;
    for (const Id in : node.in) {
      if (in != kNone) contexts[in] = Context::Function;
    }
  }
  return contexts;
}

Id add_function(Graph& graph, const Node& call, const Flaws& flaws) {
  Graph function;
  Node alone = call;
  for (size_t k = 0; k < call.in.size() && call.in[k] != kNone; ++k) {
    alone.in[k] = function.leaf(Op::Argument, call.type, k);
  }
  const Id result = expand(function, alone);
  const std::vector<Context> contexts = contexts_in(function, result);
  return rewrite(function, std::array{result}, [&](Id id, const Node& node) {
    return node.op == Op::Argument ? call.in[node.imm]
                                   : add_corrected(graph, node, flaws, contexts[id]);
  })[0];
}

}  // namespace
}  // namespace traced

Graph correct(const Graph& graph, const Flaws& flaws) {
  if (!flaws.float32.any() && !flaws.float64.any()) return graph;
  Graph result;
  rewrite(graph, graph.effects(), [&](Id, const Node& node) {
    return node.op == Op::Call && flaws.of(node.type).any()
               ? traced::add_function(result, node, flaws)
               : traced::add_corrected(result, node, flaws, traced::Context::Anything);
  });
  return result;
}

bool is_plain(const CastSpec& spec, const Flaws& flaws) {
  if (!flaws.has_float64 && (spec.from == DType::Float64 || spec.to == DType::Float64))
    return false;
  // From a 32-bit integer there is no other way.
  const bool may_round = is_float(spec.to) && (is_float(spec.from) || size_of(spec.from) == 8);
  return is_plain(spec) && !(may_round && (flaws.of(spec.from).has(Op::Convert) ||
                                           flaws.of(spec.to).has(Op::Convert)));
}

}  // namespace lanewise
