// Norms and gradient clipping. Nothing here waits for the device.
#pragma once

#include "lanewise/kernel.h"

namespace lanewise {

/// The norm of all elements together (0-d), or of each tensor (1-d), in float32, or in float64 if
/// any tensor is. `ord` is positive or infinite. No true norm that is a normal number overflows or
/// underflows on the way.
Results norm(Tensors tensors, double ord = 2, bool per_tensor = false, const Options& options = {});

/// Multiplies by min(1, max_norm / (total_norm + 1e-6)).
void clip_grads_with_norm_(Tensors grads, const Argument& max_norm, const Argument& total_norm,
                           const Options& options = {});

/// Clips by the gradients' own norm, and returns it as it was before.
Results clip_grad_norm_(Tensors grads, const Argument& max_norm, double ord = 2,
                        const Options& options = {});

/// Clamps to [-clip_value, clip_value].
void clip_grad_value_(Tensors grads, const Argument& clip_value, const Options& options = {});

}  // namespace lanewise
