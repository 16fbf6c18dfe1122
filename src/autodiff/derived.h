// The kernel that gives another's gradients. It computes the forward's values again as it needs
// them.
#pragma once

#include <vector>

#include "plan/planner.h"

namespace lanewise {

/// It takes the forward's tensors; a layout, unless they have one already; a gradient for each of
/// the forward's `results`, which may be absent; and the forward's scalars. It gives a gradient
/// for each parameter that is `wanted`, of that one's shape, dtype and layout.
///
/// It is a kernel like any other, so it has a backward kernel too.
Kernel backward_of(const Kernel& forward, size_t results, const std::vector<bool>& wanted);

/// What `backward` reads of the call that `forward` has been bound to. Refuses a call in which a
/// gradient would be lost unnoticed.
Needs needs_of(const Kernel& backward, const std::vector<bool>& wanted, const Plan::State& forward);

}  // namespace lanewise
