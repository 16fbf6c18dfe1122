// Values held within bounds, and the types in which that happens: what the activations share.
#pragma once

#include "trace/trace.h"

namespace lanewise {

/// Promotes the weakest first, so that the order of the operands does not matter.
Promoted result_type(Value x, Value a, Value b);

/// `x` in `type`. An integer that does not fit becomes the nearest that does.
Value nearest(Value x, Promoted type);

/// Raises to `min`, then lowers to `max`. One of them may be absent.
Value bounded(Value x, Value min, Value max);

/// PyTorch's clamp passes the gradient on at a bound, and its relu and hardtanh do not.
Value with_tie(Tie tie, Value y);

}  // namespace lanewise
