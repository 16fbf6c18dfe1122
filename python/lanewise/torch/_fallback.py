"""The step of tensors that our kernels cannot take, by PyTorch's own optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from lanewise.torch._clip import clip_grads_with_norm_, norm_of
from lanewise.torch._support import warn_of_fallback
from lanewise.torch._unscale import unscale_gradients

if TYPE_CHECKING:
    from lanewise.torch._optimizer import FusedOptimizer


def step_with_pytorch(optimizer: FusedOptimizer, step: Any, reason: str) -> None:
    """Unscales, clips and calls `step` one after another. This does write to the gradients."""
    name = type(optimizer).__name__
    if step.__qualname__ == "Optimizer.step":
        raise RuntimeError(f"{name}: {reason}, and PyTorch has no such optimizer to run instead")
    if optimizer.state_dtype or optimizer.master_weights or optimizer.rounding == "stochastic":
        raise RuntimeError(
            f"{name}: {reason}, and PyTorch's own code has no state_dtype, master_weights or "
            "stochastic rounding"
        )
    if optimizer.state_bits:
        raise RuntimeError(f"{name}: {reason}, and PyTorch's own code has no state_bits")
    warn_of_fallback(name, reason)
    optimizer.had_gradients = True
    params, scale, max_norm = optimizer._parameters(), optimizer._scale, optimizer.max_grad_norm
    flags = [] if optimizer.found_inf is None else [optimizer.found_inf]
    if scale is not None or flags:  # a scaler's flag may be older than the gradients
        factor = torch.ones(()) if scale is None else scale.reciprocal()
        flags += unscale_gradients(optimizer, factor, True).values()
    if max_norm is not None:
        norm = norm_of(param.grad for param in params if param.grad is not None)
        optimizer.grad_norm.copy_(norm)
        flags.append(~norm.isfinite())
    skip = any(flags)
    optimizer._report_skip(skip)
    if skip:
        return
    if max_norm is not None:
        clip_grads_with_norm_(params, max_norm, norm)
    with _without_scaler(optimizer):  # and without the hooks, which have fired already
        optimizer._run_pytorchs(step.__wrapped__ if getattr(step, "hooked", False) else step)


@contextlib.contextmanager
def _without_scaler(optimizer: FusedOptimizer) -> Iterator[None]:
    attributes = vars(optimizer)
    given = {key: attributes.pop(key) for key in attributes.keys() & {"grad_scale", "found_inf"}}
    try:
        yield
    finally:
        attributes.update(given)
