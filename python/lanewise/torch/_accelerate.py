"""What `fuse_step` changes in an Accelerator. Importing it needs Accelerate."""

from __future__ import annotations

import functools
import math
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch.amp.grad_scaler import OptState

from lanewise.torch import _wrappers
from lanewise.torch._clip import Tensors, _listed, clip_grads_with_norm_, norm_of
from lanewise.torch._optimizer import FusedOptimizer
from lanewise.torch._scaler import GradScaler
from lanewise.torch._sharding import placed_like


class FusedStepOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Accelerate's wrapper, with a clip that waits for the next step."""

    #: The limit that has been noted for the present gradients.
    _max_norm: float | None = None
    #: Where the step is to write their norm.
    _deferred_norm: torch.Tensor | None = None

    def clip_in_step(self, max_norm: float, defers_norm: bool) -> torch.Tensor:
        """Gives the norm. A deferred one costs no pass of its own, but is NaN until the step."""
        earlier = self._max_norm
        self._max_norm = min(max_norm, earlier or math.inf)
        # For a clip from within the step, and a step that goes past this wrapper.
        self.optimizer._late_clip = self.clip_now
        if not defers_norm:
            norm = self._measure()
            if earlier is None:
                return norm
            return torch.where(norm.isfinite(), norm.clamp(max=earlier), norm)  # as if clipped
        if self._deferred_norm is None:
            self._deferred_norm = torch.full_like(self.optimizer.grad_norm, math.nan)
        return self._deferred_norm

    def clip_now(self) -> None:
        """Applies a noted limit, before other code reads or changes the gradients."""
        if self._max_norm is not None:
            norm = self._measure()
            clip_grads_with_norm_(self.optimizer._parameters(), self._max_norm, norm)
            if self._deferred_norm is not None:
                self._deferred_norm.copy_(norm)
            self._forget_limit()

    def _forget_limit(self) -> None:
        self._max_norm = self._deferred_norm = self.optimizer._late_clip = None

    def _measure(self) -> torch.Tensor:
        """The norm that the gradients have without the loss scale. It does not wait."""
        params, scaler = self.optimizer._parameters(), self.scaler
        norm = norm_of(placed_like(p.grad, p) for p in params if p.grad is not None)
        if scaler is None or not scaler.is_enabled() or scaler._scale is None:
            return norm
        state = scaler._per_optimizer_states.get(id(self.optimizer))
        is_scaled = state is None or state["stage"] is OptState.READY
        return norm / scaler._scale.to(norm.device) if is_scaled else norm

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(set_to_none)
        if self.gradient_state.sync_gradients:  # or else it has done nothing
            self._forget_limit()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self._max_norm is None or not self.gradient_state.sync_gradients:
            return super().step(closure)
        if closure is not None or self.optimizer._is_watched():
            self.clip_now()
        # An infinite limit still skips a step that is not finite.
        own, norm = self.optimizer.max_grad_norm, self._deferred_norm
        self.optimizer.max_grad_norm = min(self._max_norm or math.inf, own or math.inf)
        self._forget_limit()
        try:
            result = super().step(closure)
            if norm is not None:
                norm.copy_(self.optimizer.grad_norm)
            return result
        finally:
            self.optimizer.max_grad_norm = own

    @property
    def step_was_skipped(self) -> bool:
        """Reading the flag waits for the device, so only a run with a scaler asks."""
        return self.scaler is not None and bool(self.optimizer.step_skipped)


_wrappers.forward(FusedStepOptimizer, FusedOptimizer._forwarded())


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
    for name in "backward", "clip_grad_value_":
        if getattr(method := getattr(accelerator, name), "func", None) is not _after_clips:
            setattr(accelerator, name, functools.partial(_after_clips, accelerator, method))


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


def _after_clips(accelerator: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call that changes the gradients must find them clipped, and leave no limit behind."""
    for wrapper in accelerator._optimizers:
        if isinstance(wrapper, FusedStepOptimizer):
            wrapper.clip_now()
    return call(*args, **kwargs)


def _is_trainers_own(call: FrameType) -> bool:
    """Trainer only logs the norm, after the step. A subclass that calls its method may do more."""
    frames = call, call.f_back
    return all(
        f is not None and f.f_globals.get("__name__") == "transformers.trainer" for f in frames
    )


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
                return wrapper.clip_in_step(float(max_norm), _is_trainers_own(sys._getframe(1)))
    theirs = type(accelerator).clip_grad_norm_
    return _after_clips(accelerator, theirs, accelerator, parameters, max_norm, norm_type)
