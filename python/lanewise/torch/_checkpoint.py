"""Loading an optimizer's state as it was saved."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lanewise import _core


def scalar_state(value: torch.Tensor | float, param: torch.Tensor) -> torch.Tensor:
    """A step count or the like, on its parameter's device. 16 bits would stop counting."""
    if not isinstance(value, torch.Tensor):
        return torch.full((), float(value), dtype=torch.float32, device=param.device)
    return value.to(param.device, torch.promote_types(value.dtype, torch.float32))


def _fitted(where: str, saved: dict[str, Any], param: torch.Tensor, rule: _core.Rule) -> Any:
    state = {}
    for key, value in saved.items():
        is_tensor = isinstance(value, torch.Tensor)
        if key in rule.scalar_states:
            if is_tensor and value.numel() != 1:
                raise ValueError(
                    f"{where}[{key!r}] has shape {tuple(value.shape)}, but must have one element"
                )
            state[key] = scalar_state(value, param)
            continue
        if key in rule.tensor_states and is_tensor and value.shape != param.shape:
            raise ValueError(
                f"{where}[{key!r}] has shape {tuple(value.shape)}, "
                f"but its parameter has shape {tuple(param.shape)}"
            )
        state[key] = value.to(param.device) if is_tensor else value
    return state


@contextlib.contextmanager
def exact_state(optimizer: torch.optim.Optimizer, rule: _core.Rule) -> Iterator[None]:
    """Takes the state past PyTorch's loader, which checks no shape and casts to the parameter.

    It is taken after the user's pre-hooks, and put back before the user's post-hooks.
    """
    loaded: dict[torch.Tensor, Any] = {}

    def take(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        others = dict(checkpoint["state"])
        # PyTorch refuses groups of other sizes itself.
        saved_groups, groups = checkpoint["param_groups"], optimizer.param_groups
        if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in groups]:
            return checkpoint
        for saved_group, group in zip(saved_groups, groups, strict=True):
            for name, param in zip(saved_group["params"], group["params"], strict=True):
                if name in others:
                    where = f"{type(optimizer).__name__}.load_state_dict: state[{name!r}]"
                    loaded[param] = _fitted(where, others.pop(name), param, rule)
        return {**checkpoint, "state": others}

    with (
        optimizer.register_load_state_dict_pre_hook(take),
        optimizer.register_load_state_dict_post_hook(
            lambda _: optimizer.state.update(loaded), prepend=True
        ),
    ):
        yield
