#include "trace/recording.h"

#include <algorithm>

#include "trace/parts.h"
#include "trace/reductions.h"

namespace lanewise {
namespace {

/// A sum down a column is known only when every workgroup has ended, so only numbers may meet it.
/// A kernel with state for each column pays for another launch instead.
void refuse_use_of_columns(const Trace& trace, const Node& node) {
  const Graph& graph = trace.graph;
  const auto column = std::ranges::find_if(
      node.in, [&](Id in) { return in != kNone && graph[in].scope.is_column(); });
  if (column == node.in.end()) return;
  const auto is_by_column = [](const auto& each) { return each.second.leading_axes() != 0; };
  if (std::ranges::any_of(trace.blocks, is_by_column)) {
    if (node.op != Op::Request) return;
    fail<ValueError>("a column's value cannot be reduced again; reduce its elements instead");
  }
  const auto fits = [&](Id in) {
    return in == kNone || graph[in].scope.level <= Level::Host ||
           graph[in].scope == graph[*column].scope;
  };
  if (node.op == Op::Request || !std::ranges::all_of(node.in, fits)) {
    fail<ValueError>("a reduction over an axis other than the last is a result only, and can be ",
                     "combined only with numbers; give it to a second kernel");
  }
}

/// Once items use totals, each may use another than the next, and all must still add to every one.
void keep_totals_if_items_use_any(const Graph& graph, std::vector<Id>& roots) {
  const std::vector<bool> needed = graph.needed_by(roots);
  const auto is_from_total = [&](Id id) {
    return id != kNone && graph[id].scope == Scope::call() && graph[id].depth > 0;
  };
  std::vector<Id> totals;
  bool is_used = false;
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op == Op::Request && is_from_total(id)) totals.push_back(id);
    is_used |= needed[id] && node.scope.per_item && std::ranges::any_of(node.in, is_from_total);
  }
  if (is_used) roots.insert(roots.end(), totals.begin(), totals.end());
}

}  // namespace

Signature Recording::key(const Definition& kernel, const Signature& signature, int first_scalar) {
  Signature key{{}, signature.accumulator};
  const size_t parameters = kernel.tensors.size() + kernel.scalars.size();
  for (int parameter = 0; std::cmp_less(parameter, parameters); ++parameter) {
    const ArgumentType& type =
        signature.types[slot_of(parameter, kernel.tensors.size(), first_scalar)];
    key.types.push_back({type.form, type.dtype, false, type.constant});
    key.types.back().width = kNotYetKnown;
  }
  return key;
}

Recording::Recording(const Definition& kernel, const Signature& key, const Trace::Label& label)
    : tensors(kernel.tensors.size()) {
  Trace trace(kernel.name, key, label);
  std::vector<Value> arguments;
  for (int slot = 0; std::cmp_less(slot, key.types.size()); ++slot) {
    arguments.push_back(trace.argument(slot));
  }
  for (const Value& value : kernel.body(arguments)) results.push_back({value.node(), value});
  if (results.size() > kMaxParameters) {
    fail<ValueError>("a kernel may have at most ", kMaxParameters, " results");
  }
  static_cast<Transcript&>(*this) = std::move(static_cast<Transcript&>(trace));
}

std::vector<Id> Recording::measured() const {
  std::vector<Id> nodes;
  for (const Partition& partition : partitions) {
    for (const Partition::Share& share : partition.shares) {
      if (share.like != kNone) nodes.push_back(share.like);
    }
  }
  return nodes;
}

std::vector<Value> Recording::replay(int first_scalar, bool with_effects) const {
  Trace& trace = Trace::current();
  trace.blocks.insert(blocks.begin(), blocks.end());
  trace.has_squares = has_squares;

  std::vector<Id> roots;
  for (const Result& result : results) roots.push_back(result.node);
  if (with_effects) {
    for (const Effect& each : effects) roots.insert(roots.end(), {each.value, each.condition});
    for (const Requirement& each : requirements) {
      roots.insert(roots.end(), {each.condition, each.subject});
    }
    if (skip != kNone) roots.push_back(skip);
  }
  std::ranges::copy(measured(), std::back_inserter(roots));
  keep_totals_if_items_use_any(graph, roots);
  std::vector<Id> copies(graph.size(), kNone);
  rewrite(graph, roots, [&](Id id, Node node) {
    if (is_part(node.op)) return copies[id] = resolve_part(node, partitions, copies);
    refuse_use_of_columns(trace, node);
    check_widths(node);
    if (node.op == Op::Index && node.imm != kLinear) {
      node.imm = resolve_axis(static_cast<int32_t>(node.imm >> 32));
    }
    const auto parameter = static_cast<int>(node.imm);
    return copies[id] = node.op == Op::Request    ? resolve(requests[node.imm], node.in[0])
                        : node.op != Op::Argument ? trace.graph.add(node)
                        : blocks.contains(parameter)
                            ? trace.stored(parameter, blocks.at(parameter))
                            : trace.stored(slot_of(parameter, tensors, first_scalar));
  });

  if (with_effects) {
    // The caller's skip_if comes before all that the body does.
    const Id running = trace.running();
    for (const auto& [slot, value, condition, is_flag] : effects) {
      const bool by_element = !trace.graph[copies[condition]].scope.is_scalar();
      const Id holds = by_element
                           ? copies[condition]
                           : trace.graph.add(Op::And, DType::Bool, copies[condition], running);
      trace.effects.push_back({slot, copies[value], holds, is_flag});
    }
    for (const auto& [condition, subject, parameter, need] : requirements) {
      trace.requirements.push_back({copies[condition], copies[subject], parameter, need});
    }
    if (skip != kNone) {
      trace.skip = trace.skip == kNone
                       ? copies[skip]
                       : trace.graph.add(Op::Or, DType::Bool, trace.skip, copies[skip]);
    }
  }
  std::vector<Value> values;
  for (const Result& result : results) values.push_back(result.type.holding(copies[result.node]));
  return values;
}

}  // namespace lanewise
