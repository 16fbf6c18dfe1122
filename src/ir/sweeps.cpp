#include "ir/sweeps.h"

#include <map>

namespace lanewise {
namespace {

bool is_group_value(const Node& node) { return is_reduction(node.op) && node.scope.is_local(); }

std::vector<Id> operands_of(const Graph& graph, const std::vector<Id>& nodes) {
  std::vector<Id> operands;
  for (const Id id : nodes) {
    for (const Id in : graph[id].in) {
      if (in != kNone) operands.push_back(in);
    }
  }
  return operands;
}

/// The reductions among the marked nodes that `wanted` holds for, the shallowest first.
std::vector<std::vector<Id>> by_depth(const Graph& graph, const std::vector<bool>& marked,
                                      const std::function<bool(Id)>& wanted) {
  std::map<int, std::vector<Id>> found;
  for (Id id = 0; id < graph.size(); ++id) {
    if (marked[id] && is_group_value(graph[id]) && wanted(id)) found[graph[id].depth].push_back(id);
  }
  std::vector<std::vector<Id>> levels;
  for (auto& [depth, level] : found) levels.push_back(std::move(level));
  return levels;
}

}  // namespace

std::vector<Pass> passes_of(const Graph& graph, const std::function<bool(Id)>& spans_pieces) {
  const auto is_reduced = [&](Id id) { return is_group_value(graph[id]); };
  const auto is_kept = [&](Id id) { return is_reduced(id) && spans_pieces(id); };

  std::vector<Id> effects = graph.effects();
  std::erase_if(effects, [&](Id id) { return graph[id].op == Op::Skip; });
  std::vector<std::vector<Id>> last_sweeps = by_depth(graph, graph.needed_by(effects), is_kept);
  last_sweeps.push_back(effects);

  std::vector<Pass> passes;
  for (const std::vector<Id>& last : last_sweeps) {
    // Only the values of whole units outlast a pass. Those of shorter runs are made again.
    const std::vector<bool> needed = graph.needed_by(operands_of(graph, last), is_kept);
    auto sweeps = by_depth(graph, needed, [&](Id id) { return !is_kept(id); });
    sweeps.push_back(last);
    Pass& pass = passes.emplace_back();
    for (const std::vector<Id>& ends : sweeps) {
      pass.push_back({ends, graph.needed_by(operands_of(graph, ends), is_reduced)});
    }
  }
  return passes;
}

}  // namespace lanewise
