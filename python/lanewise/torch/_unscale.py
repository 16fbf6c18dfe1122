"""Unscaling the gradients of any optimizer in place."""

from __future__ import annotations

import torch

from lanewise import _core
from lanewise.torch._sharding import Ranks
from lanewise.torch._support import by_device, warn_of_fallback, why_unsupported


def unscale_gradients(
    optimizer: torch.optim.Optimizer, inv_scale: torch.Tensor, allow_float16: bool
) -> dict[torch.device, torch.Tensor]:
    """Gives a flag for each device, which is 1 if a gradient there is not finite on any rank."""
    params = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if not allow_float16 and any(p.grad.dtype == torch.float16 for p in params):
        raise ValueError("Attempting to unscale FP16 gradients.")
    values = []
    for param in params:
        if param.grad.is_sparse:  # finite entries at one index may overflow when added
            param.grad = param.grad.coalesce()
        values.append(param.grad._values() if param.grad.is_sparse else param.grad)

    found_inf = {}
    for device, grads in by_device(values).items():
        flag = found_inf[device] = torch.zeros((), dtype=torch.float32, device=device)
        factor = inv_scale.to(device)
        if (reason := why_unsupported(grads)) is None:
            _core.unscale_(grads, flag, factor)
            continue
        warn_of_fallback("unscale_", reason)
        with torch.no_grad():
            for dtype in dict.fromkeys(grad.dtype for grad in grads):
                alike = [grad for grad in grads if grad.dtype == dtype]
                torch._amp_foreach_non_finite_check_and_unscale_(alike, flag, factor)
    if (ranks := Ranks.of(values)) is not None:
        for flag in found_inf.values():
            ranks.all_reduce(flag)
            flag.clamp_(max=1)
    return found_inf
