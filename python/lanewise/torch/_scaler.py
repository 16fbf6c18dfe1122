"""Dynamic loss scaling."""

from __future__ import annotations

from typing import Any

import torch
from torch.amp import grad_scaler
from torch.amp.grad_scaler import OptState

from lanewise import _core
from lanewise.torch._optimizer import FusedOptimizer
from lanewise.torch._support import why_unsupported
from lanewise.torch._unscale import unscale_gradients


class GradScaler(grad_scaler.GradScaler):
    """PyTorch's scaler, with the check and the unscaling inside a lanewise optimizer's step.

    That step only reads the gradients, so they stay scaled; `unscale_` first gives unscaled ones.
    """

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
        if optimizer._overrides_step or optimizer._optimizer_step_pre_hooks:
            return self._step_unfused(optimizer, *args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        scale, _ = self._check_scale_growth_tracker("step")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")

        if state["stage"] is OptState.READY:
            divisor = optimizer._scale  # the user's own, which PyTorch's scaler honours too
            optimizer.grad_scale = scale if divisor is None else scale * divisor
        else:
            optimizer.found_inf = _any_of(list(state["found_inf_per_device"].values()), scale)
        try:
            result = optimizer.step(*args, **kwargs)
        finally:
            vars(optimizer).pop("grad_scale", None)
            optimizer.found_inf = None
        if not optimizer.had_gradients:
            raise AssertionError("No inf checks were recorded for this optimizer.")
        state["found_inf_per_device"] = {scale.device: optimizer.step_skipped}
        state["stage"] = OptState.STEPPED
        return result

    def _step_unfused(self, optimizer: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
        """The user's code runs first. As in PyTorch, it sees only unscaled and finite gradients."""
        optimizer.grad_norm.fill_(torch.nan)
        skipped = optimizer.step_skipped.zero_()
        result = super().step(optimizer, *args, **kwargs)
        for flag in self._found_inf_per_device(optimizer).values():
            skipped.masked_fill_(flag.to(skipped.device).reshape(()) != 0, 1)
        return result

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


def _any_of(flags: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor | None:
    moved = [flag.to(like.device) for flag in flags]
    return sum(moved[1:], moved[0]) if moved else None
