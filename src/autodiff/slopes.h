// The derivative of each element-wise node.
#pragma once

#include <array>

#include "ir/graph.h"
#include "lanewise/value.h"

namespace lanewise {

/// A node's gradient, as it passes to each of its operands. One that gets none is absent.
using Shares = std::array<Value, 3>;

/// For a node of the current trace whose own gradient is `g`.
Shares through(Id id, Value g);

}  // namespace lanewise
