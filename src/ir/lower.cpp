#include "ir/lower.h"

#include <array>
#include <vector>

#include "ir/convert.h"

namespace lanewise {
namespace {

constexpr Id kSeveral = -2;

/// For each node: the one 8-bit Load on which it depends; kNone if it is the same for every
/// element; or else kSeveral.
std::vector<Id> sole_byte_sources(const Graph& graph) {
  std::vector<Id> source(graph.size(), kNone);
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op == Op::Load && size_of(node.type) == 1) {
      source[id] = id;
    } else if ((is_leaf(node.op) && node.scope.level == Level::Element) || node.op >= Op::Request) {
      source[id] = kSeveral;
    } else {
      for (const Id in : node.in) {
        if (in == kNone || source[in] == kNone) continue;
        source[id] = source[id] == kNone || source[id] == source[in] ? source[in] : kSeveral;
      }
    }
  }
  return source;
}

bool is_worth_a_table(const Graph& graph, Id id) {
  constexpr int kLookupCost = 5;
  Graph probe;
  rewrite(graph, std::array{id}, [&](Id, const Node& node) {
    return is_named(node.op) ? expand(probe, node) : probe.add(node);
  });
  int cost = 0;
  for (Id step = 0; step < probe.size(); ++step) {
    cost += probe[step].scope.level == Level::Element && probe[step].op != Op::Bitcast ? 1 : 0;
  }
  return cost > kLookupCost;
}

}  // namespace

bool is_plain(const CastSpec& spec) {
  if (is_narrow(spec.from) || is_narrow(spec.to) || spec.saturate) return false;
  return is_float(spec.to) ? spec.rounding == Rounding::NearestEven : !is_float(spec.from);
}

Graph lower(const Graph& graph, const Claims& claims) {
  Graph lowered;
  rewrite(graph, graph.effects(), [&](Id, const Node& node) {
    if (!is_named(node.op)) return lowered.add(node);
    if (!claims(lowered, node)) return expand(lowered, node);
    const bool plain = node.op == Op::Cast && is_plain(cast_spec(lowered, node));
    return plain ? lowered.add(Op::Convert, node.type, node.in[0]) : lowered.add(node);
  });
  return pruned(lowered);
}

Graph tabulate(const Graph& graph) {
  constexpr int kMaxTables = 8;
  const std::vector<Id> source = sole_byte_sources(graph);
  std::vector<bool> tabulated(graph.size());
  int tables = 0;
  for (const Id effect : graph.effects()) {
    const Id value = graph[effect].in[0];
    if (graph[effect].op != Op::Store || source[value] < 0 || tables == kMaxTables) continue;
    tabulated[value] = size_of(graph[value].type) <= 2 && is_worth_a_table(graph, value);
    tables += tabulated[value] ? 1 : 0;
  }

  Graph result;
  const auto emit = [&](Id id, const Node& node) {
    if (!tabulated[id]) return result.add(node);
    const Id entry = rewrite(graph, std::array{id}, [&](Id, const Node& part) {
      if (part.op != Op::Load) return result.add(part);
      return from_word(result, result.leaf(Op::Code, DType::UInt32), part.type);
    })[0];
    return result.add(Op::Lookup, node.type, entry, result.add(graph[source[id]]));
  };
  rewrite(graph, graph.effects(), emit, [&](Id id) { return tabulated[id]; });
  return result;
}

}  // namespace lanewise
