"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from lanewise import _core
from lanewise.torch._optimizer import FusedOptimizer, Group, number


class _FusedAdam(FusedOptimizer):
    def __init__(
        self, params: ParamsT, *args: Any, max_grad_norm: float | None = None, **kwargs: Any
    ) -> None:
        self._set_max_grad_norm(max_grad_norm)
        super().__init__(params, *args, **kwargs)

    def _hyperparameters(self, group: Group) -> tuple[Any, ...]:
        numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        return *map(number, numbers), bool(group["decoupled_weight_decay"]), bool(group["maximize"])

    def _state_keys(self, group: Group) -> tuple[str | None, ...]:
        return "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None, "step"


class Adam(_FusedAdam, torch.optim.Adam):
    """torch.optim.Adam as one fused step. `max_grad_norm` clips within it, over all groups."""

    _rule = _core.adam_rule()


class AdamW(_FusedAdam, torch.optim.AdamW):
    """torch.optim.AdamW as one fused step. `max_grad_norm` clips within it, over all groups."""

    _rule = _core.adamw_rule()
