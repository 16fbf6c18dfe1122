#include "schedule/lower_reductions.h"

#include "ir/convert.h"
#include "ir/program.h"
#include "ir/traced.h"
#include "trace/reductions.h"

namespace lanewise {
namespace {

using traced::bit_cast;
using traced::Traced;

/// Whether an element is the first of its group, which must be a block.
Id is_first_of(Graph& graph, Extents block) {
  const auto offset = [&](int axis) {
    const auto index = Traced<int64_t>::of(graph.leaf(Op::Index, DType::Int64, axis));
    return index & ((int64_t{1} << block.along(axis)) - 1);
  };
  return ((block.height == 0 ? offset(0) : offset(0) | offset(1)) == 0).id;
}

/// `node` reduces `x`, which is in `graph`.
Id in_steps(Graph& graph, const Node& node, Id x, Scope from) {
  const DType type = graph[x].type;
  const auto step = [&](Id terms, Scope each, Scope to, uint64_t number = 0) {
    const Id domain = each_of(graph, {each, graph[node.in[1]].width});
    return graph.add({node.op, type, {terms, domain, kNone}, number, to});
  };
  const Scope to = node.scope;
  const Scope elements = Scope::element();
  if (from == to) return x;
  // A gradient may ask for the values of blocks as terms at the elements, to sum down columns.
  if (to.is_local() || to == elements) {
    // Zeros change nothing in a balanced tree, so a block's value can stand at its first element.
    if (from != elements && node.op == Op::Sum) {
      x = graph.add(Op::Select, type, is_first_of(graph, from.extents), x, graph.constant(type, 0));
    }
    return to == elements ? x : step(x, elements, to);
  }
  // What is known only in logical order cannot be cut into chunks of memory order.
  const bool by_runs = to.is_scalar() && (graph[x].is_grouped || reads_nibbles(graph, x));
  if (from == elements && (by_runs || to.extents.width == Extents::kWhole)) {
    from = Scope::group(by_runs ? Extents{kShortRun} : Extents::row());
    x = step(x, elements, from);
  }
  return step(x, from, to, node.imm);
}

// Maxima are taken over unsigned keys that sort as the values do: no order of visits, and no
// device's idea of NaN or -0, can change the result.
template <class Word>
Id largest_float(Graph& graph, const Node& node, Scope from) {
  using Key = Traced<Word>;
  const auto largest = [&](Key keys) { return Key::of(in_steps(graph, node, keys.id, from)); };
  const auto as_float = [&](Key bits) { return graph.add(Op::Bitcast, node.type, bits.id); };
  const Key bits = Key::of(node.in[0]);
  if (graph[narrowest(graph, node.in[0])].op == Op::Abs) return as_float(largest(bits));

  // Subtracting -inf's key makes it zero, and wraps the negative NaNs to the top.
  const FloatFormat format = float_format(node.type);
  const auto sign = static_cast<Word>(format.sign_bit());
  const auto lowest = static_cast<Word>(format.min_normal_code() - 1);
  using Signed = std::make_signed_t<Word>;
  const auto if_negative = bit_cast<Word>(bit_cast<Signed>(bits) >> Signed{8 * sizeof(Word) - 1});
  const Key key = largest((bits ^ (if_negative | sign)) - lowest) + lowest;
  return as_float(select(key >= sign, key ^ sign, ~key));
}

/// Whether `bound` is the largest of `x` in some group, or is raised from that.
bool is_peak_of(const Graph& graph, Id bound, Id x) {
  const Node& node = graph[bound];
  if (node.op == Op::Largest) return node.in[0] == x && graph[node.in[1]].scope == Scope::element();
  return node.op == Op::Call && static_cast<Function>(node.imm) == Function::maximum &&
         (graph[node.in[0]].op == Op::Largest && is_peak_of(graph, node.in[0], x));
}

/// It knows the x - amax(x) of every softmax, and the -c x x of a Gaussian.
bool is_never_positive(const Graph& graph, const Node& node) {
  if (node.op == Op::Sub) return is_peak_of(graph, node.in[1], node.in[0]);
  if (node.op != Op::Mul) return false;
  const Node& factor = graph[node.in[0]];
  if (factor.op != Op::Mul || factor.in[1] != node.in[1]) return false;
  const Node& constant = graph[factor.in[0]];
  return constant.op == Op::Constant && (constant.imm & float_format(node.type).sign_bit()) != 0;
}

/// Drops what only the gradients needed, and takes the shorter exp where that serves.
Id simplified(Graph& graph, Node node) {
  if (node.op == Op::Mul && node.imm == kDetached) return node.in[0];
  if (node.op == Op::Call && static_cast<Function>(node.imm) == Function::exp &&
      is_never_positive(graph, graph[node.in[0]])) {
    node.imm = static_cast<uint64_t>(Function::exp_of_nonpositive);
  }
  return graph.add(node);
}

Id lowered(Graph& graph, const Node& node) {
  const traced::Target target(graph);
  const Scope from = graph[node.in[1]].scope;
  if (node.op == Op::Largest && is_float(node.type)) {
    return (node.type == DType::Float64 ? largest_float<uint64_t>
                                        : largest_float<uint32_t>)(graph, node, from);
  }
  // `sum(1, axis=-1)` is how a kernel asks for the width.
  if (node.op == Op::Sum && node.type == DType::Int64 && graph.is_constant(node.in[0], 1) &&
      from == Scope::element() && node.scope == Scope::group(Extents::row())) {
    return row_length(graph, {from, graph[node.in[1]].width});
  }
  const Id reduced = in_steps(graph, node, node.in[0], from);
  // Whether a tree was padded with zeros would show in the sign of a zero, which this takes away.
  const bool may_be_padded = is_float(node.type) && !node.scope.is_scalar();
  return may_be_padded ? graph.add(Op::Add, node.type, reduced, graph.constant(node.type, 0))
                       : reduced;
}

}  // namespace

void lower_reductions(Trace& trace, bool keeps_totals) {
  std::vector<Id*> places;
  for (Effect& each : trace.effects) places.insert(places.end(), {&each.value, &each.condition});
  for (Requirement& each : trace.requirements) {
    places.insert(places.end(), {&each.condition, &each.subject});
  }
  if (trace.skip != kNone) places.push_back(&trace.skip);

  std::vector<Id> roots;
  for (const Id* place : places) roots.push_back(*place);
  for (Id id = 0; keeps_totals && id < trace.graph.size(); ++id) {
    const Node& node = trace.graph[id];
    if (is_reduction(node.op) && node.scope == Scope::call()) roots.push_back(id);
  }
  Graph plain;
  roots =
      rewrite(trace.graph, roots, [&](Id, const Node& node) { return simplified(plain, node); });
  Graph graph;
  const std::vector<Id> copies = rewrite(plain, roots, [&](Id, const Node& node) {
    return is_reduction(node.op) ? lowered(graph, node) : graph.add(node);
  });
  for (size_t k = 0; k < places.size(); ++k) *places[k] = copies[k];
  trace.graph = std::move(graph);
}

}  // namespace lanewise
