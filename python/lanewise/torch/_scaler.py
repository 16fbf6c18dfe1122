"""Dynamic loss scaling."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.amp import grad_scaler
from torch.amp.grad_scaler import OptState

from lanewise import _core
from lanewise.torch._optimizer import FusedOptimizer
from lanewise.torch._support import why_unsupported
from lanewise.torch._unscale import unscale_gradients

Outputs = TypeVar("Outputs")


class GradScaler(grad_scaler.GradScaler):
    """PyTorch's scaler, with the check and the unscaling inside a lanewise optimizer's step.

    That step only reads the gradients, so they stay scaled; `unscale_` first gives unscaled ones.
    """

    #: While a step's closure runs: the scaler's record of that optimizer.
    _closures_state: dict[str, Any] | None = None

    def scale(self, outputs: Outputs) -> Outputs:  # type: ignore[override]
        """As PyTorch's."""
        if self._closures_state is not None:  # new gradients are coming, which are scaled
            self._closures_state.update(stage=OptState.READY, found_inf_per_device={})
        return super().scale(outputs)  # type: ignore[call-overload,no-any-return]

    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool,
    ) -> dict[torch.device, torch.Tensor]:
        return unscale_gradients(optimizer, inv_scale, allow_fp16)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled or not isinstance(optimizer, FusedOptimizer):
            return super().step(optimizer, *args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        scale, _ = self._check_scale_growth_tracker("step")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")

        is_watched = optimizer._is_watched()
        if not is_watched and args and args[0] is not None:
            return self._step_after(optimizer, *args, **kwargs)
        if is_watched and _takes_the_scaler(optimizer):
            return super().step(optimizer, *args, **kwargs)
        if is_watched and state["stage"] is OptState.READY:
            self.unscale_(optimizer)
        if state["stage"] is OptState.READY:
            divisor = optimizer._scale  # the user's own, which PyTorch's scaler honours too
            optimizer.grad_scale = scale if divisor is None else scale * divisor
        else:
            optimizer.found_inf = _any_of(list(state["found_inf_per_device"].values()), scale)
        try:
            if is_watched:
                if args and callable(args[0]):
                    args = functools.partial(self._run_and_unscale, optimizer, args[0]), *args[1:]
                result = _step_if_finite(optimizer, *args, **kwargs)
            else:
                result = optimizer.step(*args, **kwargs)
        finally:
            optimizer.grad_scale = None  # so that there is one to delete
            del optimizer.grad_scale
            optimizer.found_inf = None
        if optimizer.had_gradients:
            state["found_inf_per_device"] = {scale.device: optimizer.step_skipped}
        elif not getattr(optimizer, "_step_supports_amp_scaling", False):
            raise AssertionError("No inf checks were recorded for this optimizer.")
        state["stage"] = OptState.STEPPED
        return result

    def _step_after(self, optimizer: FusedOptimizer, closure: Callable[[], Any]) -> Any:
        """A closure sees unscaled gradients too, but it may replace them with scaled ones."""
        state = self._per_optimizer_states[id(optimizer)]
        has_gradients = any(param.grad is not None for param in optimizer._parameters())
        if has_gradients and state["stage"] is OptState.READY:
            self.unscale_(optimizer)
        with torch.enable_grad():
            loss = self._run(optimizer, closure)
        self.step(optimizer)
        return loss

    def _run(self, optimizer: FusedOptimizer, closure: Callable[[], Any]) -> Any:
        """Runs a closure, whose calls of `scale` and `unscale_` say what it leaves."""
        outer = self._closures_state
        self._closures_state = self._per_optimizer_states[id(optimizer)]
        try:
            return closure()
        finally:
            self._closures_state = outer

    def _run_and_unscale(self, optimizer: FusedOptimizer, closure: Callable[[], Any]) -> Any:
        """For a closure that the user's own `step` calls, and whose gradients it may then read."""
        loss = self._run(optimizer, closure)
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.READY:
            self.unscale_(optimizer)
        flags = list(state["found_inf_per_device"].values())
        optimizer.found_inf = _any_of(flags, optimizer.step_skipped)
        return loss

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if not self._enabled or new_scale is not None:
            return super().update(new_scale)
        scale, tracker = self._check_scale_growth_tracker("update")
        states = self._per_optimizer_states
        flags = [f for state in states.values() for f in state["found_inf_per_device"].values()]
        if not flags or why_unsupported([scale]):
            return super().update()
        _core.update_scale_(
            scale,
            tracker,
            _any_of(flags, scale),
            self._growth_factor,
            self._backoff_factor,
            self._growth_interval,
        )
        states.clear()


def _takes_the_scaler(optimizer: FusedOptimizer) -> bool:
    """PyTorch's older protocol, in which a user's `step` does its own unscaling."""
    is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    return is_fused and "grad_scaler" in inspect.signature(optimizer.step).parameters


def _step_if_finite(optimizer: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
    """As in PyTorch, the user's code does not run on overflow. So this waits for the device."""
    found_inf = optimizer.found_inf
    optimizer.had_gradients = found_inf is not None
    if found_inf is None and not getattr(optimizer, "_step_supports_amp_scaling", False):
        return None
    overflowed = bool(found_inf)
    # The user's code need not reach our step, so these must not be an earlier step's.
    optimizer.grad_norm.fill_(torch.nan)
    optimizer._report_skip(overflowed)
    return None if overflowed else optimizer.step(*args, **kwargs)


def _any_of(flags: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor | None:
    moved = [flag.to(like.device) for flag in flags]
    return sum(moved[1:], moved[0]) if moved else None
