// Type promotion: PyTorch's rules, and NumPy's where PyTorch has none.
#include <algorithm>
#include <utility>

#include "ir/convert.h"
#include "ir/machine_type.h"
#include "trace/trace.h"

namespace lanewise {
namespace {

using Strength = Value::Strength;

int kind(DType type) { return is_float(type) ? 2 : is_integer(type) ? 1 : 0; }

DType common_dtype(DType a, DType b) {
  if (a == b) return a;
  if (kind(a) != kind(b)) return kind(a) > kind(b) ? a : b;
  if (is_float(a)) return std::max(size_of(a), size_of(b)) == 8 ? DType::Float64 : DType::Float32;
  if (is_exact(a, b)) return b;
  if (is_exact(b, a)) return a;
  for (const DType wider : {DType::Int16, DType::Int32, DType::Int64}) {
    if (is_exact(a, wider) && is_exact(b, wider)) return wider;
  }
  fail<TypeError>("no integer type holds both ", a, " and ", b, "; cast one of them");
}

bool may_not_fit(Value x, DType dtype) {
  return x.strength() == Strength::Number && is_integer(x.dtype()) && is_integer(dtype);
}

Id with_brief_functions(Graph& graph, Id x, int depth) {
  Node node = graph[x];
  if (node.op == Op::Call) {
    const auto function = static_cast<Function>(node.imm);
    if (brief_form(function) == function) return x;
    node.imm = static_cast<uint64_t>(brief_form(function));
  } else if (node.op == Op::Select && depth > 0) {
    node.in[1] = with_brief_functions(graph, node.in[1], depth - 1);
    node.in[2] = with_brief_functions(graph, node.in[2], depth - 1);
  } else {
    return x;
  }
  return graph.add(node);
}

}  // namespace

Promoted common_type(Promoted a, Promoted b) {
  if (a.strength == b.strength) {
    // A number is a uint64 only when it is too large for an int64.
    const bool huge = a.strength == Strength::Number && kind(a.dtype) == 1 && kind(b.dtype) == 1;
    return {huge ? std::max(a.dtype, b.dtype) : common_dtype(a.dtype, b.dtype), a.strength};
  }
  if (a.strength < b.strength) std::swap(a, b);
  if (kind(a.dtype) >= kind(b.dtype)) return a;
  return {b.strength == Strength::Number && is_float(b.dtype) ? DType::Float32 : b.dtype,
          a.strength};
}

Promoted float_type(Promoted type) { return common_type(type, {DType::Float64, Strength::Number}); }

bool is_narrowed(Value x, Promoted type) {
  return is_integer(x.dtype()) && is_integer(type.dtype) && !is_exact(x.dtype(), type.dtype);
}

Id bound(Value x, Promoted type) {
  if (!is_narrowed(x, type)) return operand(x, type);
  Graph& graph = current_graph();
  const Id nearest = convert(graph, x.node(), type.dtype, Rounding::NearestEven, true);
  return convert(graph, nearest, compute_type(type.dtype));
}

Id operand(Value x, Promoted type) {
  Graph& graph = current_graph();
  if (may_not_fit(x, type.dtype) && x.dtype() != type.dtype) {
    const Id nearest = bound(x, type);
    const Id fits = graph.add(Op::Eq, DType::Bool, convert(graph, nearest, x.dtype()), x.node());
    require({fits, DType::Bool, Strength::Number}, x, text("must fit ", type.dtype));
    return nearest;
  }
  const Id wrapped = is_integer(type.dtype) && !is_exact(x.dtype(), type.dtype)
                         ? convert(graph, x.node(), type.dtype)
                         : x.node();
  return convert(graph, wrapped, compute_type(type.dtype));
}

Value promote(Value x, Value other) {
  other.node();
  const Promoted type = common_type(x, other);
  return type.holding(operand(x, type));
}

Id before_rounding(Value x, DType dtype) {
  constexpr int kSelectsDeep = 4;
  const auto is_short = [](DType type) { return is_float(type) && is_narrow(type); };
  if (!is_short(x.dtype()) || !is_short(dtype)) return x.node();
  return with_brief_functions(current_graph(), x.node(), kSelectsDeep);
}

}  // namespace lanewise
