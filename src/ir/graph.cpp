#include "ir/graph.h"

#include <algorithm>

#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {
namespace {

uint8_t dependencies(const Graph& graph, const Node& node) {
  constexpr uint8_t kOnRow = kOnCall | kOnDevice | kOnTensor;
  uint8_t inherited = 0;
  for (const Id in : node.in) inherited |= in == kNone ? 0 : graph[in].depends;
  switch (node.op) {
    case Op::Constant: return 0;
    case Op::Argument: return node.depends;
    case Op::Position:
    case Op::RowWord:
    case Op::GroupWord: return kOnRow;
    case Op::IndexHigh:
    case Op::Chunk: return kOnRow | kOnChunk;
    case Op::Load:
    case Op::IndexLow:
    case Op::Store:
    case Op::Raise: return kOnRow | kOnElement;
    case Op::Code: return kOnRow | kOnCode;
    case Op::Lookup: return inherited & ~kOnCode;
    case Op::Sum:
    case Op::Largest: return node.imm != 0 ? kOnRow | kOnSubtotal : kOnCall | kOnDevice | kOnTotal;
    case Op::Write: return kOnRow | kOnTotal;
    default: return inherited;
  }
}

}  // namespace

Id Graph::simplify(const Node& node) {
  const auto [a, b, c] = node.in;
  const auto bits = [&](Id id) { return id == kNone ? 0 : nodes_[id].imm; };
  if (node.depends == 0 && is_named(node.op)) return expand(*this, node);
  if (node.depends == 0 && !is_leaf(node.op) && node.op < Op::Lookup) {
    return constant(node.type, evaluate(node, nodes_[a].type, bits(a), bits(b), bits(c)));
  }
  const bool exact = !is_float(node.type);  // x + 0 changes a float's -0
  switch (node.op) {
    case Op::Select:
      if (nodes_[a].op == Op::Constant) return bits(a) != 0 ? b : c;
      return b == c ? b : kNone;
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
    case Op::Shl:
    case Op::Shr: return exact && is_constant(b, 0) ? a : kNone;
    default: return kNone;
  }
}

Id Graph::add(Node node) {
  node.depends = dependencies(*this, node);
  if (const Id simpler = simplify(node); simpler != kNone) return simpler;
  if (size() == kMaxNodes) {
    throw ValueError(text("a kernel may have at most ", kMaxNodes, " primitive operations"));
  }
  const auto [entry, is_new] = known_.try_emplace({node.op, node.type, node.in, node.imm}, size());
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

Graph pruned(const Graph& graph) {
  Graph result;
  rewrite(graph, graph.effects(), [&](Id, const Node& node) { return result.add(node); });
  return result;
}

}  // namespace lanewise
