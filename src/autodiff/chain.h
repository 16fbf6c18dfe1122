// The chain rule over the current trace, in reverse.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "trace/trace.h"

namespace lanewise {

/// For each node from which a gradient would reach one of `sources`, the float type of what it
/// holds. That is the node's own, except where `where` chooses among narrow floats as words.
std::vector<std::optional<DType>> varying_with(const Graph& graph, std::span<const Id> sources);

/// One rule serves reductions and broadcasting alike: a share of a gradient has a *domain*, of
/// whose every part it counts once, and a share that passes to a coarser scope is summed to it. So
/// a weight's gradient is the sum of its elements' shares, and a sum's gradient is broadcast back.
class Chain {
 public:
  /// With `by_runs`, a scalar's shares are summed as a grouped stage can, to save a flat one.
  Chain(std::span<const Id> sources, bool by_runs);

  /// Adds to a node's gradient.
  void add(Id node, Domain domain, Value share);
  /// Says that other items of the list have a share here, although this one has none.
  void expect(Id node);

  /// Passes all shares on, back to the sources.
  void run();

  /// A source's gradient, with a value for each part of `domain`. It is absent if no share has
  /// reached it. A sum over the list is made even then if `in_every_item`, since others may have
  /// one.
  Value gradient(Id source, Domain domain, DType type, bool in_every_item) {
    return summed(sums_[source], domain, type, in_every_item);
  }

 private:
  using Sums = std::map<Domain, Value>;

  Value sum(Value share, Domain from, Scope to) const;
  Value summed(const Sums& sums, Domain into, DType type, bool is_due) const;
  void pass_through_reduction(Id id);
  void pass_through_part(Id id);

  Graph& graph_;
  bool by_runs_;
  // By node.
  std::vector<std::optional<DType>> held_;
  std::vector<Sums> sums_;
  std::vector<bool> expected_;
};

}  // namespace lanewise
