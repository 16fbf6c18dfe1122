// The rules that treat a parameter as a matrix. Only PyTorch's classes run them.
#pragma once

#include "lanewise/step.h"

namespace lanewise {

/// Tensors: params, grads, row_var, col_var, variance. Scalars: step, lr, beta2_decay, eps1 (which
/// may be absent), eps2, d, weight_decay, maximize.
Rule adafactor_rule();

/// Tensors: params, grads, momentum_buffer, update. Scalars: lr, weight_decay, momentum, nesterov,
/// eps. The first pass leaves the direction in `update`, with a norm of 1. The caller makes that
/// orthogonal in StepOptions::before_finish, and the second pass steps by it.
Rule muon_rule();

}  // namespace lanewise
