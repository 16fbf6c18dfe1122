#include "backends/cpu/fuse.h"

#include <optional>
#include <utility>

#include "ir/program.h"

namespace lanewise::cpu {
namespace {

std::vector<Id> inputs_of(const Graph& graph, Id id) {
  std::vector<Id> inputs(graph[id].in.begin(), graph[id].in.end());
  std::erase(inputs, kNone);
  if (is_reduction(graph[id].op)) inputs.push_back(id);
  return inputs;
}

/// How far a pattern has matched.
struct Match {
  const Term* next;
  std::vector<Id> inner{};
  std::vector<Id> leaves{};
};

class Matcher {
 public:
  explicit Matcher(const Graph& graph) : graph_(graph), uses_(graph.size()) {
    for (Id id = 0; id < graph.size(); ++id) {
      for (const Id in : graph[id].in) {
        if (in != kNone) ++uses_[in];
      }
    }
  }

  /// Gives `so_far`, continued through the tree under a node that the pattern uses `times` times.
  std::optional<Match> match(Id id, Match so_far,
                             int times = 1) const {  // NOLINT(misc-no-recursion)
    const Term& term = *so_far.next++;
    if (term.operands == 0) {
      so_far.leaves.push_back(id);
      return so_far;
    }
    // A step's values are all words, so a pattern need not name a change of their type.
    while (!so_far.inner.empty() && is_retyped(graph_[id]) &&
           may_be_inside(id, so_far.inner[0], times)) {
      so_far.inner.push_back(id);
      id = graph_[id].in[0];
      times = 1;
    }
    if (!fits(graph_[id], term) ||
        !(so_far.inner.empty() || may_be_inside(id, so_far.inner[0], times))) {
      return std::nullopt;
    }
    so_far.inner.push_back(id);
    std::vector<Id> inputs = inputs_of(graph_, id);
    if (term.op == Op::Mul && term.operands == 1) {
      return inputs[0] == inputs[1] ? match(inputs[0], so_far, 2) : std::nullopt;
    }
    const bool commutes = term.op == Op::Add || term.op == Op::Mul || term.op == Op::Xor ||
                          term.op == Op::And || term.op == Op::Or;
    for (int order = 0; order < (commutes ? 2 : 1); ++order) {
      std::optional<Match> found = so_far;
      for (const Id in : inputs) found = found ? match(in, *found) : std::nullopt;
      if (found) return found;
      std::swap(inputs.front(), inputs.back());
    }
    return std::nullopt;
  }

 private:
  bool fits(const Node& node, const Term& term) const {
    return node.op == term.op && graph_[node.in[0]].type == term.type && bytes_of(node.type) == 4;
  }
  bool is_retyped(const Node& node) const {
    return node.op == Op::Bitcast && size_of(node.type) == 4 &&
           size_of(graph_[node.in[0]].type) == 4;
  }
  /// A magnitude and a comparison of one cost less to compute again than to store and load.
  bool is_cheap(const Node& node) const {
    const auto is_magnitude = [&](int k) { return graph_[node.in[k]].op == Op::Abs; };
    return node.op == Op::Abs || (node.op == Op::Lt && (is_magnitude(0) || is_magnitude(1)));
  }
  bool may_be_inside(Id id, Id root, int times) const {
    const Node& node = graph_[id];
    return (uses_[id] == times || is_cheap(node)) && section_of(node) == section_of(graph_[root]);
  }

  const Graph& graph_;
  std::vector<int> uses_;
};

}  // namespace

std::vector<Fused> fuse(const Graph& graph, Target target) {
  const Matcher matcher(graph);
  const std::vector<Fusion> patterns = fusions(target);
  std::vector<Fused> fused(graph.size());
  std::vector<bool> is_read(graph.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    // A cheap node may be inside one step, and an operand of another.
    if (is_read[id]) fused[id].is_inside = false;
    if (fused[id].is_inside) continue;
    fused[id].inputs = inputs_of(graph, id);
    for (const Fusion& pattern : patterns) {
      const std::optional<Match> found = matcher.match(id, {pattern.terms.data()});
      if (!found) continue;
      for (const Id inner : found->inner) fused[inner].is_inside = true;
      fused[id] = {false, pattern.run, found->leaves};
      break;
    }
    for (const Id in : fused[id].inputs) is_read[in] = true;
  }
  return fused;
}

}  // namespace lanewise::cpu
