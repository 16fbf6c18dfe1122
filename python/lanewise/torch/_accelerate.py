"""What `fuse_step` changes in an Accelerator. Importing it needs Accelerate."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from lanewise.torch._clip import Tensors, _listed
from lanewise.torch._optimizer import FusedOptimizer
from lanewise.torch._scaler import GradScaler


class FusedStepOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Accelerate's wrapper, with a clip that waits for the next step."""

    _max_norm = math.inf
    _norm: torch.Tensor | None = None

    def clip_in_step(self, max_norm: float) -> torch.Tensor:
        """Gives a tensor that is NaN until the step writes the norm to it."""
        self._max_norm = min(self._max_norm, max_norm)
        if self._norm is None:
            self._norm = torch.full_like(self.optimizer.grad_norm, math.nan)
        return self._norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self._norm is None or not self.gradient_state.sync_gradients:
            return super().step(closure)
        own = self.optimizer.max_grad_norm
        self.optimizer.max_grad_norm = min(self._max_norm, own or math.inf)
        try:
            result = super().step(closure)
            self._norm.copy_(self.optimizer.grad_norm)
            return result
        finally:
            self.optimizer.max_grad_norm, self._max_norm, self._norm = own, math.inf, None

    @property
    def step_was_skipped(self) -> bool:
        """Reading the flag waits for the device, so only a run with a scaler asks."""
        return self.scaler is not None and bool(self.optimizer.step_skipped)


def check(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA") or (kind == "FSDP" and not accelerator.is_fsdp2):
        raise ValueError(f"fuse_step: {kind} does its own clipping and stepping")
    for wrapper in accelerator._optimizers:
        if not isinstance(wrapper.optimizer, FusedOptimizer):
            _warn_of(wrapper.optimizer)


def install(accelerator: Any) -> None:
    theirs = accelerator.scaler
    if theirs is not None and not isinstance(theirs, GradScaler):
        accelerator.scaler = GradScaler(theirs._device, enabled=theirs.is_enabled())
        accelerator.scaler.load_state_dict(theirs.state_dict())
    for wrapper in accelerator._optimizers:
        wrapper.scaler = accelerator.scaler
        _adopt(wrapper)
    accelerator.prepare_optimizer = functools.partial(_prepare_optimizer, accelerator)
    accelerator.clip_grad_norm_ = functools.partial(_clip_grad_norm_, accelerator)


def _warn_of(optimizer: torch.optim.Optimizer) -> None:
    name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
    warnings.warn(f"fuse_step: {name} is not lanewise's, so its step is not fused", stacklevel=4)


def _adopt(wrapper: Any) -> None:
    if isinstance(wrapper.optimizer, FusedOptimizer):
        wrapper.__class__ = FusedStepOptimizer


def _prepare_optimizer(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    wrapper = type(accelerator).prepare_optimizer(accelerator, *args, **kwargs)
    if not isinstance(wrapper.optimizer, FusedOptimizer):
        _warn_of(wrapper.optimizer)
    _adopt(wrapper)
    return wrapper


def _with_gradients(parameters: list[torch.Tensor]) -> set[int]:
    return {id(parameter) for parameter in parameters if parameter.grad is not None}


def _clip_grad_norm_(
    accelerator: Any, parameters: Tensors, max_norm: float, norm_type: float = 2
) -> Any:
    """Leaves it to the step if it spans just what one optimizer updates."""
    parameters = _listed(parameters)
    if float(norm_type) == 2 and max_norm > 0 and accelerator.sync_gradients:
        clipped = _with_gradients(parameters)
        for wrapper in accelerator._optimizers:
            is_fused = isinstance(wrapper, FusedStepOptimizer)
            if is_fused and clipped == _with_gradients(wrapper.optimizer._parameters()):
                return wrapper.clip_in_step(float(max_norm))
    return type(accelerator).clip_grad_norm_(accelerator, parameters, max_norm, norm_type)
