#include "backends/cpu/shortcut.h"

#include <algorithm>
#include <array>

namespace lanewise::cpu {
namespace {

/// `abs(subject) < limit`, or `limit < abs(subject)`, with a positive constant for a limit.
struct Comparison {
  Id subject;
  uint64_t limit;
  bool is_below;
};

std::optional<Comparison> comparison_at(const Graph& graph, Id id) {
  const Node& node = graph[id];
  if (node.op != Op::Lt || node.scope.level != Level::Element) return std::nullopt;
  const bool is_below = graph[node.in[0]].op == Op::Abs;
  const Node& magnitude = graph[node.in[is_below ? 0 : 1]];
  const Node& limit = graph[node.in[is_below ? 1 : 0]];
  if (magnitude.op != Op::Abs || limit.op != Op::Constant) return std::nullopt;
  if (limit.imm == 0 || limit.imm >= float_format(limit.type).sign_bit()) return std::nullopt;
  return Comparison{magnitude.in[0], limit.imm, is_below};
}

/// Zeros are too common to count as unusual, though they are below every limit.
bool agree_at_zeros(const Graph& graph, Id subject, std::array<Id, 2> terms) {
  const DType type = graph[subject].type;
  return std::ranges::all_of(
      std::array{uint64_t{0}, float_format(type).sign_bit()}, [&](auto zero) {
        Graph folded;
        const std::vector<Id> values = rewrite(graph, terms, [&](Id id, const Node& node) {
          return id == subject ? folded.constant(type, zero) : folded.add(node);
        });
        return values[0] == values[1];
      });
}

/// `replaced` are the sums that a usual tile leaves out or takes in a simpler form.
std::vector<Shortcut::Tiles> tiles_of(const Graph& graph, Id first_new,
                                      const std::vector<Id>& replaced, const Shortcut& shortcut) {
  using enum Shortcut::Tiles;
  std::vector<Id> roots = graph.effects();
  roots.insert(roots.end(), {shortcut.subject, shortcut.low, shortcut.high});
  for (const auto& [simpler, sum] : shortcut.stands_for) roots.push_back(simpler);
  const auto is_replaced = [&](Id id) { return std::ranges::count(replaced, id) > 0; };
  const std::vector<bool> needed = graph.needed_by(roots, is_replaced);
  std::vector<Shortcut::Tiles> tiles;
  for (Id id = 0; id < graph.size(); ++id) {
    const bool is_usual = needed[id] && !is_replaced(id);
    tiles.push_back(id < first_new ? (is_usual ? All : Unusual) : (is_usual ? Usual : None));
  }
  return tiles;
}

/// Takes every comparison of the subject's magnitude for false, and lets the graph fold the rest.
std::optional<Shortcut> add_shortcut_by(Id subject, Graph& graph) {
  const Id first_new = graph.size();
  const DType type = graph[subject].type;
  Shortcut shortcut{subject};
  uint64_t low = 0;
  uint64_t high = float_format(type).magnitude_mask();
  const auto assume = [&](Id id, const Node& node) {
    const std::optional<Comparison> found = comparison_at(graph, id);
    if (!found || found->subject != subject) return graph.add(node);
    found->is_below ? low = std::max(low, found->limit) : high = std::min(high, found->limit);
    return graph.constant(DType::Bool, 0);
  };

  std::vector<Id> replaced;
  for (Id id = 0; id < first_new; ++id) {
    Node sum = graph[id];
    if (sum.op != Op::Sum) continue;
    const Id term = rewrite(graph, std::array{sum.in[0]}, assume)[0];
    if (term == sum.in[0] || !agree_at_zeros(graph, subject, {sum.in[0], term})) continue;
    replaced.push_back(id);
    // Lanes start at +0 and never become -0, so adding a zero changes nothing.
    if (graph.is_constant(term, 0)) continue;
    sum.in[0] = term;
    sum.imm = ~static_cast<uint64_t>(id);  // keeps it apart from any equal sum
    shortcut.stands_for[graph.add(sum)] = id;
  }
  if (replaced.size() == shortcut.stands_for.size()) return std::nullopt;
  shortcut.low = graph.constant(type, low);
  shortcut.high = graph.constant(type, high);
  shortcut.tiles = tiles_of(graph, first_new, replaced, shortcut);
  return shortcut;
}

}  // namespace

std::optional<Shortcut> add_shortcut(Graph& graph) {
  // An attempt adds fewer than twice the nodes that there are.
  if (!graph.contains(Op::Sum) || graph.size() > Graph::kMaxNodes / 4) return std::nullopt;
  for (Id id = 0; id < graph.size(); ++id) {
    const std::optional<Comparison> found = comparison_at(graph, id);
    if (!found) continue;
    Graph extended = graph;
    if (std::optional<Shortcut> shortcut = add_shortcut_by(found->subject, extended)) {
      graph = std::move(extended);
      return shortcut;
    }
  }
  return std::nullopt;
}

}  // namespace lanewise::cpu
