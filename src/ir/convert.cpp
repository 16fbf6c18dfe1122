#include "ir/convert.h"

#include "ir/machine_type.h"

namespace lanewise {
namespace {

// Through the bits, since a device that flushes would call a subnormal zero.
Id is_nonzero(Graph& graph, Id x) {
  const DType type = graph[x].type;
  if (is_exponent_only(type)) return graph.constant(DType::Bool, 1);
  const DType word = word_type(type);
  Id bits = to_word(graph, x);
  if (is_float(type) && float_format(type).has_negative_zero()) {
    bits =
        graph.add(Op::And, word, bits, graph.constant(word, float_format(type).magnitude_mask()));
  }
  return graph.add(Op::Ne, DType::Bool, bits, graph.constant(word, 0));
}

Id from_bool(Graph& graph, Id x, DType to) {
  const DType word = word_type(to);
  const Id one = to_word(graph, convert(graph, graph.constant(DType::UInt32, 1), to));
  return graph.add(Op::Bitcast, to, graph.add(Op::Select, word, x, one, graph.constant(word, 0)));
}

}  // namespace

Id narrowest(const Graph& graph, Id x) {
  const Node& node = graph[x];
  if (node.op != Op::Cast) return x;
  const CastSpec spec = cast_spec(graph, node);
  const bool same_kind = is_float(spec.from) == is_float(spec.to);
  return same_kind && is_exact(spec.from, spec.to) && !spec.saturate ? node.in[0] : x;
}

Id convert(Graph& graph, Id x, DType to, Rounding rounding, bool saturate, Id noise) {
  if (graph[x].type == DType::Bool) return to == DType::Bool ? x : from_bool(graph, x, to);
  const Id source = narrowest(graph, x);
  const DType origin = graph[source].type;
  if (to == DType::Bool) return is_nonzero(graph, source);

  const bool exact = is_exact(origin, to);
  if (exact || (is_integer(origin) && is_integer(to))) rounding = Rounding::NearestEven;
  if (is_float(origin) && is_integer(to)) saturate = false;  // it always clamps
  if (exact && !(is_float(origin) && float_format(origin).has_infinity())) saturate = false;
  if (origin == to && !saturate) return source;

  // Narrow types widen first, exactly: a small integer on its way to a float becomes float32.
  const DType from = graph[x].type;
  if (from == to && !saturate) return x;
  const DType through = is_narrow(from)                                        ? compute_type(from)
                        : is_narrow(origin) && is_float(to) && !is_float(from) ? DType::Float32
                                                                               : from;
  if (through != from && (through != to || saturate)) {
    return convert(graph, convert(graph, x, through), to, rounding, saturate, noise);
  }
  const Id used_noise = rounding == Rounding::Stochastic ? noise : kNone;
  return graph.add({Op::Cast, to, {x, used_noise, kNone}, cast_imm(rounding, saturate)});
}

Id from_memory(Graph& graph, Id stored, DType dtype) {
  return convert(graph, stored, compute_type(dtype));
}

Id to_memory(Graph& graph, Id x, DType dtype) {
  return convert(graph, convert(graph, x, dtype), memory_type(dtype));
}

Id to_word(Graph& graph, Id x) {
  if (graph[x].type == DType::Bool) return from_bool(graph, x, DType::UInt32);
  return graph.add(Op::Bitcast, word_type(graph[x].type), x);
}

Id from_word(Graph& graph, Id word, DType type) {
  const Id bits = graph.add(Op::Convert, word_type(type), word);
  return type == DType::Bool ? is_nonzero(graph, bits) : graph.add(Op::Bitcast, type, bits);
}

}  // namespace lanewise
