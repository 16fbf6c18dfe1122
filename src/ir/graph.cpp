#include "ir/graph.h"

#include <algorithm>

#include "core/nibbles.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {
namespace {

/// Fills in what a node inherits from its operands.
void infer(const Graph& graph, Node& node) {
  Scope inherited = Scope::constant();
  int64_t width = kAnyWidth;
  node.depth = 0;
  node.is_grouped = false;
  for (const Id in : node.in) {
    if (in == kNone) continue;
    inherited = finer(inherited, graph[in].scope);
    width = common_width(width, graph[in].width);
    node.depth = std::max(node.depth, graph[in].depth);
    node.is_grouped |= graph[in].is_grouped;
  }
  const bool is_group = node.scope.level == Level::Group;
  switch (node.op) {
    case Op::Constant: node.scope = Scope::constant(); break;
    case Op::Position:
    case Op::Size:
    case Op::Field:
    case Op::HostWord: node.scope = Scope::item(); break;
    case Op::Code: node.scope = {Level::Entry}; break;
    case Op::Index: node.is_grouped = true; break;
    case Op::IndexLow:
    case Op::IndexHigh: node.is_grouped = node.imm >> kWindowShift != 0; break;
    case Op::Part:
    case Op::Splice: node.scope = Scope::element(); break;
    // An operand with one element for each row, or for all rows, merely broadcasts.
    case Op::Argument:
      node.is_grouped = is_group && node.scope.extents != Extents::row() &&
                        node.scope.extents != Extents{Extents::kWhole, Extents::kLargestBlock};
      break;
    case Op::Request:
    case Op::Sum:
    case Op::Largest:
      node.depth += 1;
      node.is_grouped = is_group;
      width = node.in[1] == kNone ? kAnyWidth : graph[node.in[1]].width;
      break;
    case Op::Store:
    case Op::Raise: break;
    default:
      if (!is_leaf(node.op)) node.scope = inherited;
  }
  if (!is_leaf(node.op) && !is_part(node.op)) node.width = Domain(node.scope, width).width;
}

}  // namespace

Scope domain_of(const Node& node) {
  const bool is_reduced = node.scope.is_scalar() ? node.depth > 0 : node.is_grouped;
  return is_reduced ? node.scope : Scope::element();
}

/// Of `uint64(high) << 32 | uint64(low)`, one half, still as a uint64; of anything else, kNone.
Id Graph::half_of(Id joined, bool high) const {
  const auto is_widened = [&](Id id) {
    return nodes_[id].op == Op::Cast && nodes_[nodes_[id].in[0]].type == DType::UInt32;
  };
  const Node& both = nodes_[joined];
  if (both.op != Op::Or || both.type != DType::UInt64) return kNone;
  const Node& upper = nodes_[both.in[0]];
  if (upper.op != Op::Shl || !is_constant(upper.in[1], 32)) return kNone;
  if (!is_widened(upper.in[0]) || !is_widened(both.in[1])) return kNone;
  return high ? upper.in[0] : both.in[1];
}

Id Graph::simplify(const Node& node) {
  const auto [a, b, c] = node.in;
  const auto bits = [&](Id id) { return id == kNone ? 0 : nodes_[id].imm; };
  const bool is_known = node.scope.level == Level::Constant;
  if (is_known && is_named(node.op)) return expand(*this, node);
  if (is_known && !is_leaf(node.op) && node.op < Op::Lookup) {
    return constant(node.type, evaluate(node, nodes_[a].type, bits(a), bits(b), bits(c)));
  }
  const bool exact = !is_float(node.type);  // x + 0 changes a float's -0
  switch (node.op) {
    case Op::Select:
      if (nodes_[a].op == Op::Constant) return bits(a) != 0 ? b : c;
      // Which groups a value has is not yet known while a body is recorded.
      return b == c && nodes_[b].op == Op::Constant ? b : kNone;
    case Op::Convert: return nodes_[a].type == node.type ? a : kNone;
    case Op::Bitcast:
      if (nodes_[a].type == node.type) return a;
      return nodes_[a].op == Op::Bitcast ? add(Op::Bitcast, node.type, nodes_[a].in[0]) : kNone;
    case Op::And:
      if (is_constant(a, 0) || (node.type == DType::Bool && is_constant(b, 1))) return a;
      if (is_constant(b, 0) || (node.type == DType::Bool && is_constant(a, 1))) return b;
      return kNone;
    case Op::Add:
    case Op::Or:
    case Op::Xor:
      if (exact && is_constant(a, 0)) return b;
      [[fallthrough]];
    case Op::Sub:
    case Op::Shl: return exact && is_constant(b, 0) ? a : kNone;
    // An element's index is two words, and a hash that takes it apart again should cost nothing.
    case Op::Shr: return is_constant(b, 0) ? a : is_constant(b, 32) ? half_of(a, true) : kNone;
    case Op::Cast: {
      const bool wraps = node.type == DType::UInt32 && !cast_spec(*this, node).saturate;
      const Id low = wraps ? half_of(a, false) : kNone;
      return low == kNone ? kNone : nodes_[low].in[0];
    }
    default: return kNone;
  }
}

Id Graph::add(Node node) {
  infer(*this, node);
  // An operand that makes no difference to the value still has its say in the shape.
  const Id simpler = simplify(node);
  const auto shape_of = [](const Node& each) { return std::pair(domain_of(each), each.width); };
  if (simpler != kNone && shape_of(nodes_[simpler]) == shape_of(node)) return simpler;
  if (size() == kMaxNodes) {
    throw ValueError(text("a kernel may have at most ", kMaxNodes, " primitive operations"));
  }
  const auto [entry, is_new] =
      known_.try_emplace({node.op, node.type, node.in, node.imm, node.scope, node.width}, size());
  if (is_new) nodes_.push_back(node);
  return entry->second;
}

bool Graph::contains(Op op) const {
  return std::any_of(nodes_.begin(), nodes_.end(), [&](const Node& node) { return node.op == op; });
}

std::vector<Id> Graph::effects() const {
  std::vector<Id> found;
  for (Id id = 0; id < size(); ++id) {
    if (is_effect(nodes_[id].op)) found.push_back(id);
  }
  return found;
}

std::vector<bool> Graph::needed_by(std::span<const Id> roots,
                                   const std::function<bool(Id)>& stops) const {
  std::vector<bool> needed(nodes_.size());
  for (const Id root : roots) needed[root] = true;
  for (Id id = size() - 1; id >= 0; --id) {
    if (!needed[id] || (stops && stops(id))) continue;
    for (const Id in : nodes_[id].in) {
      if (in != kNone) needed[in] = true;
    }
  }
  return needed;
}

std::vector<Id> rewrite(const Graph& from, std::span<const Id> roots,
                        const std::function<Id(Id, const Node&)>& emit,
                        const std::function<bool(Id)>& stops) {
  const std::vector<bool> needed = from.needed_by(roots, stops);
  std::vector<Id> emitted(needed.size(), kNone);
  for (size_t id = 0; id < needed.size(); ++id) {
    if (!needed[id]) continue;
    Node node = from[static_cast<Id>(id)];
    for (Id& in : node.in) in = in == kNone ? kNone : emitted[in];
    emitted[id] = emit(static_cast<Id>(id), node);
  }
  std::vector<Id> results;
  for (const Id root : roots) results.push_back(emitted[root]);
  return results;
}

bool reads_nibbles(const Graph& graph, Id id) {
  const std::vector<bool> needed =
      graph.needed_by(std::array{id}, [&](Id each) { return is_reduction(graph[each].op); });
  for (; id >= 0; --id) {
    const Node& node = graph[id];
    if (needed[id] && node.op == Op::Argument && is_nibble(node.type) && !node.scope.is_scalar())
      return true;
  }
  return false;
}

Graph pruned(const Graph& graph) {
  Graph result;
  rewrite(graph, graph.effects(), [&](Id, const Node& node) { return result.add(node); });
  return result;
}

}  // namespace lanewise
