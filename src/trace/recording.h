// A body's graph, kept after its trace so that other kernels can be derived from it.
#pragma once

#include <map>
#include <span>
#include <utility>
#include <vector>

#include "trace/trace.h"

namespace lanewise {

struct Recording {
  /// All that the graph depends on.
  struct Key {
    std::vector<ArgumentType> types;
    DType accumulator;

    Key(std::span<const ArgumentType> types, DType accumulator);
    auto operator<=>(const Key&) const = default;
  };

  struct Result {
    Id node;
    DType dtype;
  };

  /// Of the current trace, when its body has returned.
  Recording(std::span<const Value> arguments, std::span<const Value> returned);

  /// Whether these parameters of the current trace have the recorded types.
  bool fits(std::span<const Value> arguments) const;

  /// Whether a result needs a parameter's value.
  bool reads(int parameter) const;
  /// Whether a gradient would pass from what is assigned to `target` back to `parameter`.
  bool assigns_from(int target, int parameter) const;
  /// Whether a float result is made from the bits of a value that varies with `parameter`.
  bool uses_bits_of(int parameter) const;

  /// In their compute types.
  struct Replay {
    std::vector<Value> results;
    /// What each reduction takes in, and what stands for its result.
    std::vector<Value> reduced;
    std::vector<Value> totals;
  };
  /// Adds the graph to the current trace, without its effects. `arguments` are parameters that
  /// fit, and `totals` take the place of the reductions' results.
  Replay replay(std::span<const Value> arguments, std::span<const Value> totals) const;

  Key key;
  Graph graph;
  std::vector<Result> results;
  std::vector<Effect> effects;
  std::vector<Reduced> reductions;
  std::vector<std::pair<Id, Id>> reinterpreted;
  bool may_skip = false;
};

}  // namespace lanewise
