// Reverse-mode derivatives of a trace's nodes.
#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"
#include "lanewise/value.h"

namespace lanewise {

/// `x`, but no gradient passes through it.
Value detach(Value x);

/// Gives `bits`, and notes that they are x's, so that a gradient cannot end in them unnoticed.
Value as_bits_of(Value x, Value bits);

bool is_detached(const Node& node);

/// Marks the nodes from which a gradient would reach one of `sources`. Reductions pass none.
std::vector<bool> varying_with(const Graph& graph, std::span<const Id> sources);

/// The gradient of the sum of `results` times `seeds` for each of `inputs`, added to the current
/// trace. An absent seed counts as zero, and an input that no gradient reaches gets an absent one.
std::vector<Value> gradients(std::span<const Value> results, std::span<const Value> seeds,
                             std::span<const Value> inputs);

}  // namespace lanewise
