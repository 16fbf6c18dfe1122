#include "autodiff/chain.h"

#include "autodiff/slopes.h"
#include "ir/machine_type.h"
#include "ir/program.h"
#include "trace/parts.h"
#include "trace/reductions.h"

namespace lanewise {
namespace {

Value plus(Value a, Value b) { return !a.present() ? b : !b.present() ? a : a + b; }

Value as(Value x, DType type) { return value_of(cast(x, type).node()); }

}  // namespace

std::vector<std::optional<DType>> varying_with(const Graph& graph, std::span<const Id> sources) {
  std::vector<std::optional<DType>> held(graph.size());
  for (const Id source : sources) {
    if (is_float(graph[source].type)) held[source] = graph[source].type;
  }
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op == Op::Mul && node.imm == kDetached) continue;
    for (const Id in : node.in) {
      if (in == kNone || !held[in]) continue;
      const DType type = *held[in];
      if (node.op == Op::Bitcast) {
        if (is_narrow(type) && (node.type == type || node.type == DType::UInt32)) held[id] = type;
      } else if (node.op == Op::Select) {
        held[id] = type;
      } else if (is_float(node.type) && is_float(graph[in].type)) {
        held[id] = node.type;
      }
    }
  }
  return held;
}

Chain::Chain(std::span<const Id> sources, bool by_runs)
    : graph_(current_graph()),
      by_runs_(by_runs),
      held_(varying_with(graph_, sources)),
      sums_(held_.size()),
      expected_(held_.size()) {}

// Gradients stay in the compute type, like the values between two steps of a formula.
void Chain::add(Id node, Domain domain, Value share) {
  if (node == kNone || !share.present() || !held_[node]) return;
  share = as(share, compute_type(*held_[node]));
  // A part of one element has been broadcast along the row.
  if (graph_[node].width == 1 && domain.width != 1) {
    share = sum(share, domain, Scope::group(Extents::row()));
    domain.width = 1;
  }
  Value& total = sums_[node][domain];
  total = plus(total, share);
}

void Chain::expect(Id node) {
  if (node != kNone && held_[node]) expected_[node] = true;
}

Value Chain::sum(Value share, Domain from, Scope to) const {
  if (by_runs_ && from == Domain() && to.is_scalar()) {
    const Scope runs = Scope::group({kShortRun});
    return sum(sum(share, from, runs), runs, to);
  }
  return value_of(reduce(Op::Sum, share.node(), from, to));
}

Value Chain::summed(const Sums& sums, Domain into, DType type, bool is_due) const {
  const Scope to = into.scope;
  Sums finer = sums;
  const auto direct = finer.extract(into);
  const Value own = direct ? as(direct.mapped(), type) : Value();
  if (to.per_item && !to.is_column()) {
    Value total;
    for (const auto& [domain, share] : finer) total = plus(total, sum(as(share, type), domain, to));
    return plus(total, own);
  }
  if (finer.empty() && !is_due) return own;

  // Every signature of a list must make this sum exactly once, so the shares first meet within
  // each item: in its elements, its rows or its blocks, or else in a scalar of it.
  Domain from = finer.size() > 1 ? Scope::item()
                : finer.empty()  ? Domain(Scope::element(), Trace::current().signature.width)
                                 : finer.begin()->first;
  if (to.is_column()) {
    const uint8_t height = to.extents.height == Extents::kWhole ? 0 : to.extents.height;
    from = {Scope::group({to.extents.width, height}), into.width};
  }
  const Value terms = summed(finer, from, type, false);
  return plus(sum(terms.present() ? terms : as(0.0, type), from, to), own);
}

void Chain::pass_through_reduction(Id id) {
  const Node node = graph_[id];
  const Id terms = node.in[0];
  const Domain from{graph_[node.in[1]].scope, graph_[node.in[1]].width};
  Value share =
      summed(sums_[id], {node.scope, node.width}, node.type, expected_[id] && !node.scope.per_item);
  if (!share.present()) return expected_[id] ? expect(terms) : void();
  if (node.op == Op::Largest) {
    // Ties share it evenly.
    const Value is_largest = value_of(terms) == value_of(id);
    const Value one_each = as(is_largest, node.scope.is_local() ? node.type : DType::Int64);
    const Value ties = value_of(reduce(Op::Sum, one_each.node(), from, node.scope));
    // An empty group has none, and the next derivative would be 0 / 0.
    share = where(is_largest, share / where(ties == 0, 1, ties), 0);
  }
  add(terms, from, share);
}

// Each of the two is the other's gradient.
void Chain::pass_through_part(Id id) {
  const Node node = graph_[id];
  const Value share = summed(sums_[id], {Scope::element(), node.width}, node.type, false);
  if (!share.present()) return;
  const Window window = Trace::current().windows[node.imm];
  const Id zero = graph_.constant(node.type, 0);
  const Domain whole{Scope::element(), window.whole};
  if (node.op == Op::Part)
    return add(node.in[0], whole, value_of(splice(zero, share.node(), window)));
  add(node.in[0], whole, value_of(splice(share.node(), zero, window)));
  add(node.in[1], {Scope::element(), window.count}, value_of(part(share.node(), window)));
}

void Chain::run() {
  for (Id id = static_cast<Id>(sums_.size()) - 1; id >= 0; --id) {
    const Node node = graph_[id];
    const bool is_reached = !sums_[id].empty() || expected_[id];
    if (is_reduction(node.op)) {
      // A total's shares and its ties keep their two numbers even where they are not made, so that
      // no item adds its own to another total's.
      uint64_t& totals = Trace::current().totals;
      const uint64_t next = totals + (node.scope.per_item ? 0 : 2);
      if (is_reached) pass_through_reduction(id);
      totals = next;
      continue;
    }
    if (is_leaf(node.op) || !is_reached) continue;
    if (expected_[id]) std::ranges::for_each(node.in, [&](Id in) { expect(in); });
    if (is_part(node.op)) {
      pass_through_part(id);
      continue;
    }
    // Where a group's value is used, its shares are summed at once, so that the rest of their way
    // is taken once for each group. Scalars and inputs leave that to the end: one sum serves all.
    if (node.scope.level == Level::Group && node.is_grouped && !sums_[id].empty()) {
      const Domain own{node.scope, node.width};
      sums_[id] = {{own, summed(sums_[id], own, compute_type(*held_[id]), false)}};
    }
    for (const auto& [domain, sum] : sums_[id]) {
      const Shares shares = through(id, sum);
      for (size_t k = 0; k < shares.size(); ++k) add(node.in[k], domain, shares[k]);
    }
  }
}

}  // namespace lanewise
