#include "backends/cpu/detours.h"

#include <limits>

#include "ir/lower.h"
#include "ir/traced.h"
#include "math/format.h"

namespace lanewise::cpu {
namespace {

using traced::Traced;

#include "backends/cpu/odd-inl.h"

template <class Word, class Float>
Id odd_integer(Graph& graph, Id x) {
  const DType type = graph[x].type;
  return graph.add(Op::Bitcast, type, odd_integer<Float>(Traced<Word>::of(x), is_signed(type)).id);
}

/// A float32 that any narrower float takes for `x`.
Id odd_float32(Graph& graph, Id x) {
  const DType type = graph[x].type;
  if (size_of(type) == 4)
    return graph.add(Op::Convert, DType::Float32, odd_integer<uint32_t, float>(graph, x));
  if (is_integer(type)) x = odd_integer<uint64_t, double>(graph, x);
  const auto wide = Traced<uint64_t>::of(graph.add(Op::Convert, DType::Float64, x));
  return traced::convert<float>(traced::bit_cast<double>(odd_float64(wide))).id;
}

template <class T>
Id whole_number(Id node, Rounding rounding) {
  constexpr T kAllWhole = 1 / std::numeric_limits<T>::epsilon();
  const auto x = Traced<T>::of(node);
  const Traced<T> rounder = select(x < 0, Traced<T>(-kAllWhole), Traced<T>(kAllWhole));
  const Traced<T> nearest = select(abs(x) < kAllWhole, (x + rounder) - rounder, x);
  if (rounding == Rounding::Up) return select(nearest < x, nearest + 1, nearest).id;
  if (rounding == Rounding::Down) return select(nearest > x, nearest - 1, nearest).id;
  return nearest.id;
}

Node detour(Graph& graph, Node cast, Target target) {
  const auto [from, to, rounding, saturate] = cast_spec(graph, cast);
  if (is_narrow(from) || (from == DType::Float32 && (is_narrow(to) || to == DType::Int32))) {
    return cast;
  }
  if (cast_step(target, cast_spec(graph, cast)) != nullptr) return cast;
  if (is_exponent_only(to)) return cast;  // it tells -0 from what float32 would round to that
  Id& x = cast.in[0];
  const bool is_random = rounding == Rounding::Stochastic;
  if (is_float(from) && is_integer(to)) {
    if (is_random) return cast;
    x = (from == DType::Float32 ? whole_number<float> : whole_number<double>)(x, rounding);
    cast.imm = cast_imm(Rounding::TowardZero, saturate);
  } else if (!is_float(to) || !is_narrow(to)) {
    return cast;
  } else if (is_integer(from) && to != DType::BFloat16) {
    // What float32 rounds is far beyond these formats' range.
    x = graph.add(Op::Convert, DType::Float32, x);
  } else if (is_integer(from) ? !is_random : rounding == Rounding::NearestEven) {
    x = odd_float32(graph, x);
  }
  return cast;
}

}  // namespace

Graph with_detours(const Graph& graph, Target target) {
  Graph result;
  const traced::Target into(result);
  rewrite(graph, graph.effects(), [&](Id, const Node& node) {
    const bool is_ours = node.op == Op::Cast && (node.imm & kUncorrected) == 0;
    return result.add(is_ours ? detour(result, node, target) : node);
  });
  return result;
}

}  // namespace lanewise::cpu
