#include "backends/cpu/grouped_compiler.h"

#include <algorithm>
#include <map>

#include "ir/sweeps.h"

namespace lanewise::cpu {
namespace {

/// By width, the stores that each phase is yet to make.
using Wanted = std::map<int, std::vector<Phase::Port>>;

Id input_of(const Graph& graph, Id end) {
  const Node& node = graph[end];
  if (node.op == Op::Raise) return node.in[2];
  return graph[node.in[0]].scope.is_column() ? graph[node.in[0]].in[0] : node.in[0];
}

/// What the phase takes from a coarser one is added to `wanted`.
Phase build_phase(const Graph& graph, const Sweep& sweep, int width, Wanted& wanted,
                  Target target) {
  Phase phase{width, {}, {}};
  Program program;
  const auto port = [&](Phase::Port next) {
    phase.ports.push_back(next);
    return phase.ports.size() - 1;
  };
  const auto is_at_hand = [&](Id id) {
    return is_leaf(graph[id].op) || is_reduction(graph[id].op) ||
           std::ranges::count(sweep.takes, id) > 0;
  };
  const auto is_given = [&](Id id) {
    return is_at_hand(id) || graph[id].scope.is_scalar() || width_of(graph[id]) != width;
  };
  const auto emit = [&](Id id, const Node& node) {
    if (node.op == Op::Constant || !is_given(id)) return program.graph.add(node);
    // The scalars are computed once for all phases, which read them as their fields.
    if (node.scope.is_scalar()) return program.graph.leaf(Op::Field, node.type, id);
    if (!is_at_hand(id)) {
      std::vector<Phase::Port>& coarser = wanted[width_of(node)];
      const auto is_there = [&](Phase::Port each) { return each.node == id && each.end == kNone; };
      if (std::ranges::none_of(coarser, is_there)) coarser.push_back({id});
    }
    return program.graph.leaf(Op::Load, node.type, port({id}));
  };
  const std::vector<Phase::Port> stores = wanted[width];
  std::vector<Id> roots(stores.size());
  std::ranges::transform(stores, roots.begin(), &Phase::Port::node);
  for (size_t k = 0; const Id value : rewrite(graph, roots, emit, is_given)) {
    program.graph.add(
        {Op::Store, program.graph[value].type, {value, kNone, kNone}, port(stores[k++])});
  }
  phase.routine = compile_lowered(std::move(program), target);
  phase.routine.tile = kGroupedTile;
  return phase;
}

GroupedRoutine::Phases build_phases(const Graph& graph, const Sweep& sweep, Target target) {
  Wanted wanted;
  for (const Id end : sweep.ends) {
    wanted[is_reduction(graph[end].op) ? 0 : width_of(graph[end])].push_back(
        {input_of(graph, end), end});
  }
  for (const Id id : sweep.keeps) {
    std::vector<Phase::Port>& ports = wanted[0];
    const auto port = std::ranges::find(ports, id, &Phase::Port::node);
    (port != ports.end() ? *port : ports.emplace_back(Phase::Port{id})).is_kept = true;
  }
  GroupedRoutine::Phases phases;
  // Building one can add coarser ones, which the loop then reaches.
  for (auto next = wanted.begin(); next != wanted.end(); ++next) {
    phases.push_back(build_phase(graph, sweep, next->first, wanted, target));
  }
  std::ranges::reverse(phases);
  return phases;
}

}  // namespace

GroupedRoutine compile_grouped(const Program& program, Target target) {
  GroupedRoutine routine;
  routine.program = lowered_for(target, program);
  const Graph& graph = routine.program.graph;
  const auto is_long = [&](Id id) {
    return graph[id].scope.is_local() && !is_short_run(graph[id].scope.extents);
  };

  routine.reductions.resize(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.scope.is_scalar()) routine.scalars.push_back(id);
    if (is_reduction(node.op)) {
      routine.reductions[id] = {fold_for(target, node.op, node.type),
                                accumulate_for(target, node.op, node.type)};
    }
    routine.has_units |=
        (is_reduction(node.op) || node.op == Op::Store || node.op == Op::Raise) && is_long(id);
  }
  // A row that a GPU holds in registers is short enough to keep values for.
  const Units& units = program.walk.units;
  const bool keeps_rows = routine.has_units && units.is_resident && units.extents.height == 0;
  if (keeps_rows) {
    routine.room =
        std::max<int64_t>(units.threads * units.vectors * program.walk.vector, kGroupedPatch);
  }
  for (const Pass& pass : passes_of(graph, is_long, {}, keeps_rows)) {
    GroupedRoutine::Pass& built = routine.passes.emplace_back();
    int outputs = 0;
    for (const Sweep& sweep : pass) {
      routine.kept.insert(routine.kept.end(), sweep.keeps.begin(), sweep.keeps.end());
      built.sweeps.emplace_back();
      for (Phase& phase : build_phases(graph, sweep, target)) {
        routine.buffers = std::max(routine.buffers, phase.routine.buffers);
        outputs += static_cast<int>(phase.routine.stores.size());
        (phase.width == Extents::kWhole ? built.rows : built.sweeps.back())
            .push_back(std::move(phase));
      }
      routine.outputs = std::max(routine.outputs, outputs);
    }
  }
  return routine;
}

}  // namespace lanewise::cpu
