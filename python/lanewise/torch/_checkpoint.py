"""Loading an optimizer's state as it was saved, or else not at all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from lanewise.torch._sharding import placements
from lanewise.torch._state import MASTERS, scalar_state

if TYPE_CHECKING:
    from lanewise.torch._optimizer import FusedOptimizer, Group


def _check_tensor(where: str, value: Any, param: torch.Tensor, dtype: torch.dtype | None) -> None:
    """Without a `dtype`, any float will do."""
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"{where} is a {type(value).__name__}, but must be a tensor")
    if value.shape != param.shape:
        raise ValueError(
            f"{where} has shape {tuple(value.shape)}, "
            f"but its parameter has shape {tuple(param.shape)}"
        )
    if placements(value) != placements(param):
        raise ValueError(
            f"{where} has placements {placements(value)}, but its parameter has {placements(param)}"
        )
    is_real = value.is_floating_point() and value.itemsize >= 2
    is_float = value.is_complex() if param.is_complex() else is_real
    is_float |= value.dtype == param.dtype  # Adagrad has state for a frozen integer too
    if not (is_float if dtype is None else value.dtype == dtype):
        need = dtype or f"a float that suits its {param.dtype} parameter"
        raise ValueError(f"{where} has dtype {value.dtype}, but must be {need}")


def _fitted(
    optimizer: FusedOptimizer, where: str, key: str, value: Any, param: torch.Tensor
) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    master_key, master_dtype = MASTERS.get(param.dtype, (None, None))
    if key == "step" or key in optimizer._rule.scalar_states:
        if is_tensor and value.numel() != 1:
            raise ValueError(f"{where} has shape {tuple(value.shape)}, but must have one element")
        if not is_tensor and not isinstance(value, (int, float)):
            raise ValueError(f"{where} is a {type(value).__name__}, but must be a number")
        return scalar_state(value, param)
    if key in optimizer._rule.tensor_states:
        _check_tensor(where, value, param, None)
    elif key == master_key:
        if not optimizer.master_weights:
            raise ValueError(f"{where} needs an optimizer with master_weights=True")
        _check_tensor(where, value, param, master_dtype)
    elif key not in optimizer.other_state_keys:
        raise ValueError(f"{where} is state that this optimizer cannot use for a {param.dtype}")
    return value.to(param.device) if is_tensor else value


def _needed_keys(optimizer: FusedOptimizer, where: str, group: Group) -> list[str]:
    try:
        optimizer._hyperparameters(group)
        keys = optimizer._state_keys(group)
    except KeyError as missing:
        raise ValueError(f"{where} lacks {missing}") from None
    return [key for key in keys if key is not None and key not in optimizer._optional_state]


@contextlib.contextmanager
def exact_state(optimizer: FusedOptimizer) -> Iterator[None]:
    """Takes the state past PyTorch's loader, which checks no shape and casts to the parameter.

    It is taken after the user's pre-hooks, and put back before the user's post-hooks.
    """
    call = f"{type(optimizer).__name__}.load_state_dict"
    before = {"state": optimizer.state, "param_groups": optimizer.param_groups}
    loaded: dict[torch.Tensor, dict[str, Any]] = {}
    labels: dict[torch.Tensor, str] = {}

    def take(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        others = dict(checkpoint["state"])
        # PyTorch refuses groups of other sizes itself.
        saved_groups, groups = checkpoint["param_groups"], optimizer.param_groups
        if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in groups]:
            return checkpoint
        for saved_group, group in zip(saved_groups, groups, strict=True):
            for name, param in zip(saved_group["params"], group["params"], strict=True):
                if name in others:
                    where = labels[param] = f"{call}: state[{name!r}]"
                    loaded[param] = {
                        key: _fitted(optimizer, f"{where}[{key!r}]", key, value, param)
                        for key, value in others.pop(name).items()
                        if value is not None
                    }
        return {**checkpoint, "state": others}

    def put_back(_: torch.optim.Optimizer) -> None:
        """Only now do the groups of an old checkpoint have their defaults."""
        try:
            for index, group in enumerate(optimizer.param_groups):
                keys = _needed_keys(optimizer, f"{call}: param_groups[{index}]", group)
                for param in filter(loaded.get, group["params"]):
                    if missing := [key for key in keys if key not in loaded[param]]:
                        raise ValueError(f"{labels[param]} lacks {missing[0]!r}")
        except Exception:
            vars(optimizer).update(before)
            raise
        optimizer.state.update(loaded)

    with (
        optimizer.register_load_state_dict_pre_hook(take),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        yield
