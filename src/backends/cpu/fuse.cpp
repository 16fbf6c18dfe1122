#include "backends/cpu/fuse.h"

#include <array>
#include <optional>
#include <utility>

#include "ir/program.h"
#include "math/function_list.h"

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

  /// Gives `so_far`, continued through the tree under a node.
  std::optional<Match> match(Id id, Match so_far) const {  // NOLINT(misc-no-recursion)
    const Term& term = *so_far.next++;
    if (term.operands == 0) {
      so_far.leaves.push_back(id);
      return so_far;
    }
    if (!fits(graph_[id], term) || !(so_far.inner.empty() || is_private(id, so_far.inner[0]))) {
      return std::nullopt;
    }
    so_far.inner.push_back(id);
    std::vector<Id> inputs = inputs_of(graph_, id);
    const bool commutes = term.op == Op::Add || term.op == Op::Mul || term.op == Op::Xor;
    for (int order = 0; order < (commutes ? 2 : 1); ++order) {
      std::optional<Match> found = so_far;
      for (const Id in : inputs) found = found ? match(in, *found) : std::nullopt;
      if (found) return found;
      std::swap(inputs.front(), inputs.back());
    }
    return std::nullopt;
  }

  /// The sums of the small, middling and large squares of one float32 value, if `last` ends them.
  std::optional<std::array<Id, 3>> sums_of_squares(Id last) const {
    constexpr std::array kClasses{Function::small_square, Function::middle_square,
                                  Function::large_square};
    const auto squared = [&](Id sum, Function which) {
      if (graph_[sum].op != Op::Sum || graph_[sum].type != DType::Float32) return kNone;
      const Node& call = graph_[graph_[sum].in[0]];
      const bool fits = call.op == Op::Call && static_cast<Function>(call.imm) == which;
      return fits && is_private(graph_[sum].in[0], sum) ? call.in[0] : kNone;
    };
    const Id x = squared(last, kClasses[2]);
    if (x == kNone) return std::nullopt;
    std::array sums{last, last, last};
    for (const int k : {0, 1}) {
      while (sums[k] >= 0 && squared(sums[k], kClasses[k]) != x) --sums[k];
      if (sums[k] < 0) return std::nullopt;
    }
    return sums;
  }

 private:
  bool fits(const Node& node, const Term& term) const {
    return node.op == term.op && graph_[node.in[0]].type == term.type && bytes_of(node.type) == 4;
  }
  bool is_private(Id id, Id root) const {
    return uses_[id] == 1 && section_of(graph_[id]) == section_of(graph_[root]);
  }

  const Graph& graph_;
  std::vector<int> uses_;
};

}  // namespace

std::vector<Fused> fuse(const Graph& graph, Target target) {
  const Matcher matcher(graph);
  const std::vector<Fusion> patterns = fusions(target);
  std::vector<Fused> fused(graph.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    if (fused[id].is_inside) continue;
    if (const auto sums = matcher.sums_of_squares(id); sums && squares_step(target) != nullptr) {
      for (const Id sum : *sums) fused[sum].is_inside = fused[graph[sum].in[0]].is_inside = true;
      const auto [small, middle, large] = *sums;
      fused[id] = {
          false, squares_step(target), {graph[graph[id].in[0]].in[0], small, middle, large}};
      continue;
    }
    fused[id].inputs = inputs_of(graph, id);
    for (const Fusion& pattern : patterns) {
      const std::optional<Match> found = matcher.match(id, {pattern.terms.data()});
      if (!found) continue;
      for (const Id inner : found->inner) fused[inner].is_inside = true;
      fused[id] = {false, pattern.run, found->leaves};
      break;
    }
  }
  return fused;
}

}  // namespace lanewise::cpu
