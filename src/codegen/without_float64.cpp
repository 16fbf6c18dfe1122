// On a device without float64, such a value is its bits. That serves for all but arithmetic.
#include <limits>

#include "codegen/flaws.h"
#include "ir/traced.h"

namespace lanewise {
namespace {

using Word = traced::Traced<uint64_t>;
constexpr uint64_t kSign = to_bits(-0.0);
constexpr uint64_t kInfinity = to_bits(std::numeric_limits<double>::infinity());

traced::Mask compare(Op op, Word a, Word b) {
  const auto size = [](Word x) { return x & ~kSign; };
  const auto rank = [&](Word x) { return select(x >= kSign, kSign - size(x), kSign + size(x)); };
  const traced::Mask ordered = (size(a) <= kInfinity) & (size(b) <= kInfinity);
  const traced::Mask holds = traced::Mask::make(op, rank(a).id, rank(b).id);
  return op == Op::Ne ? holds | !ordered : holds & ordered;
}

Id on_bits(Graph& graph, Node node) {
  const traced::Target target(graph);
  const auto operand = [&](int k) { return Word::of(node.in[k]); };
  switch (node.op) {
    case Op::Neg: return (operand(0) ^ kSign).id;
    case Op::Abs: return (operand(0) & ~kSign).id;
    case Op::Eq:
    case Op::Ne:
    case Op::Lt:
    case Op::Le: return compare(node.op, operand(0), operand(1)).id;
    case Op::Select:
    case Op::Bitcast:
    case Op::Read: break;
    default:
      if (!is_leaf(node.op) && !is_effect(node.op)) throw NeedsFloat64();
  }
  if (node.type == DType::Float64) node.type = DType::UInt64;
  return graph.add(node);
}

}  // namespace

Graph without_float64(const Graph& lowered) {
  const auto is_wide = [&](Id id) { return id != kNone && lowered[id].type == DType::Float64; };
  Graph result;
  rewrite(lowered, lowered.effects(), [&](Id id, const Node& node) {
    return is_wide(id) || is_wide(lowered[id].in[0]) ? on_bits(result, node) : result.add(node);
  });
  return result;
}

}  // namespace lanewise
