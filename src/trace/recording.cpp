#include "trace/recording.h"

#include <algorithm>
#include <utility>

#include "autodiff/slopes.h"
#include "ir/convert.h"

namespace lanewise {
namespace {

/// The node of a parameter that is no constant, if the body got one.
std::vector<Id> nodes_of(const Graph& graph, int parameter) {
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].op == Op::Argument && std::cmp_equal(graph[id].imm, parameter)) return {id};
  }
  return {};
}

/// Through reductions too.
std::vector<bool> varying_with(const Recording& recording, int parameter) {
  std::vector<Id> sources = nodes_of(recording.graph, parameter);
  const std::vector<bool> varies = varying_with(recording.graph, sources);
  for (const Reduced& reduction : recording.reductions) {
    if (varies[reduction.elements]) sources.push_back(reduction.result);
  }
  return varying_with(recording.graph, sources);
}

}  // namespace

Recording::Key::Key(std::span<const ArgumentType> types, DType accumulator)
    : types(types.begin(), types.end()), accumulator(accumulator) {
  for (ArgumentType& type : this->types) type.per_tensor = false;
}

Recording::Recording(std::span<const Value> arguments, std::span<const Value> returned)
    : key(Trace::current().types.first(arguments.size()), Trace::current().accumulator),
      graph(Trace::current().graph),
      effects(Trace::current().effects),
      reductions(Trace::current().reductions),
      reinterpreted(Trace::current().reinterpreted) {
  for (const Value& value : returned) {
    results.push_back(
        {value.node(), common_type({DType::Bool, Value::Strength::Tensor}, value).dtype});
  }
}

bool Recording::fits(std::span<const Value> arguments) const {
  std::vector<ArgumentType> types;
  for (const Value& argument : arguments) {
    if (argument.parameter() >= 0) {
      types.push_back(Trace::current().types[argument.parameter()]);
    } else if (argument.present()) {  // a bool, which reaches a body as a constant of its own
      types.push_back({ArgumentType::Form::Constant, argument.dtype(), false,
                       static_cast<uint64_t>(argument.constant().value_or(0))});
    } else {
      types.emplace_back();
    }
  }
  return Key(types, key.accumulator) == key;
}

bool Recording::reads(int parameter) const {
  std::vector<Id> roots(results.size());
  std::ranges::transform(results, roots.begin(), &Result::node);
  const std::vector<bool> needed = graph.needed_by(roots);
  return std::ranges::any_of(nodes_of(graph, parameter), [&](Id id) { return needed[id]; });
}

bool Recording::uses_bits_of(int parameter) const {
  std::vector<Id> roots;
  for (const Result& result : results) {
    if (is_float(result.dtype)) roots.push_back(result.node);
  }
  const std::vector<bool> varies = varying_with(*this, parameter);
  const std::vector<bool> needed = graph.needed_by(
      roots, [&](Id id) { return graph[id].type == DType::Bool || is_detached(graph[id]); });
  return std::ranges::any_of(reinterpreted, [&](std::pair<Id, Id> noted) {
    return varies[noted.first] && needed[noted.second] && !varies[noted.second];
  });
}

bool Recording::assigns_from(int target, int parameter) const {
  const std::vector<bool> varies = varying_with(*this, parameter);
  return std::ranges::any_of(
      effects, [&](const Effect& effect) { return effect.slot == target && varies[effect.value]; });
}

Recording::Replay Recording::replay(std::span<const Value> arguments,
                                    std::span<const Value> totals) const {
  Trace& trace = Trace::current();
  std::vector<Id> roots(results.size());
  std::ranges::transform(results, roots.begin(), &Result::node);
  for (const Reduced& reduction : reductions) roots.push_back(reduction.elements);
  for (const Reduced& reduction : reductions) roots.push_back(reduction.result);

  const auto place_of = [&](Id id) -> size_t {
    return std::ranges::find(reductions, id, &Reduced::result) - reductions.begin();
  };
  const auto is_total = [&](Id id) { return place_of(id) < reductions.size(); };
  const auto emit = [&](Id id, Node node) {
    if (is_total(id)) return convert(trace.graph, totals[place_of(id)].node(), node.type);
    // The trace has this leaf already, so it keeps its own dependencies.
    if (node.op == Op::Argument) node.imm = arguments[node.imm].parameter();
    return trace.graph.add(node);
  };

  Replay replayed;
  for (const Id id : rewrite(graph, roots, emit, is_total)) {
    std::vector<Value>& part = replayed.results.size() < results.size()      ? replayed.results
                               : replayed.reduced.size() < reductions.size() ? replayed.reduced
                                                                             : replayed.totals;
    part.emplace_back(id, trace.graph[id].type, Value::Strength::Tensor);
  }
  return replayed;
}

}  // namespace lanewise
