#include "ir/sweeps.h"

#include <map>

#include "ir/program.h"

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

/// Not a mere conversion of what was loaded, nor a change of sign.
bool is_worth_keeping(const Node& node) {
  const bool is_arithmetic = (node.op >= Op::Add && node.op <= Op::Sqrt) || node.op == Op::Call;
  return is_arithmetic && is_float(node.type) && node.scope == Scope::element();
}

/// By node: the first pass, and the sweep in it, that can keep it.
using Keepers = std::map<Id, std::pair<size_t, size_t>>;

/// Adds a sweep to the last pass. It keeps what `may_keep` holds for.
void add_sweep(const Graph& graph, const std::vector<Id>& ends,
               const std::function<bool(Id)>& may_keep, Keepers& keepers,
               std::vector<Pass>& passes) {
  const auto stops = [&](Id id) { return is_group_value(graph[id]) || keepers.contains(id); };
  Sweep sweep{ends, graph.needed_by(operands_of(graph, ends), stops)};
  for (Id id = 0; id < graph.size(); ++id) {
    if (!sweep.needs[id]) continue;
    if (const auto keeper = keepers.find(id); keeper != keepers.end()) {
      sweep.takes.push_back(id);
      std::vector<Id>& kept = passes[keeper->second.first][keeper->second.second].keeps;
      if (std::ranges::count(kept, id) == 0) kept.push_back(id);
    } else if (is_worth_keeping(graph[id]) && may_keep(id)) {
      keepers[id] = {passes.size() - 1, passes.back().size()};
    }
  }
  passes.back().push_back(std::move(sweep));
}

}  // namespace

std::vector<Pass> passes_of(const Graph& graph, const std::function<bool(Id)>& spans_pieces,
                            const std::function<bool(Id)>& may_keep, bool has_room_for_units) {
  const auto is_short = [&](Id id) {
    return is_group_value(graph[id]) && is_short_run(graph[id].scope.extents);
  };
  const auto is_kept = [&](Id id) { return is_group_value(graph[id]) && spans_pieces(id); };

  std::vector<Id> effects = graph.effects();
  std::erase_if(effects, [&](Id id) { return graph[id].op == Op::Skip; });
  std::vector<std::vector<Id>> last_sweeps = by_depth(graph, graph.needed_by(effects), is_kept);
  last_sweeps.push_back(effects);

  std::vector<Pass> passes;
  Keepers keepers;
  for (const std::vector<Id>& last : last_sweeps) {
    // Only the values of whole units outlast a pass. Those of shorter runs are made again.
    const std::vector<bool> needed = graph.needed_by(operands_of(graph, last), is_kept);
    auto sweeps = by_depth(graph, needed, [&](Id id) { return !is_kept(id); });
    sweeps.push_back(last);
    passes.emplace_back();
    if (!has_room_for_units) keepers.clear();
    for (const std::vector<Id>& ends : sweeps) {
      const bool has_room = has_room_for_units || std::ranges::all_of(ends, is_short);
      const auto keeps = [&](Id id) { return has_room && (!may_keep || may_keep(id)); };
      add_sweep(graph, ends, keeps, keepers, passes);
    }
  }
  return passes;
}

}  // namespace lanewise
