"""PyTorch's tensors for the state that a rule declares."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from lanewise import _core
from lanewise._interop import dtype_name
from lanewise.torch._sharding import local
from lanewise.torch._support import as_real

#: A tensor that a step has made: its parameter, that parameter's state, and its key there.
Made = tuple[torch.Tensor, dict[str, Any], str]


def parse_state_dtype(optimizer: str, given: Any) -> torch.dtype | None:
    if given is None:
        return None
    found = getattr(torch, given if isinstance(given, str) else dtype_name(given), None)
    if not (isinstance(found, torch.dtype) and found.is_floating_point and found.itemsize >= 2):
        raise ValueError(
            f"{optimizer}: state_dtype is {given!r}, "
            "but must be float16, bfloat16, float32 or float64"
        )
    return found


@functools.lru_cache(maxsize=256)
def dtype_for(
    declared: _core.StateList, param: torch.dtype, precision: _core.Precision
) -> torch.dtype | None:
    """Of new state, or None if such a parameter has none. Complex numbers are pairs of reals."""
    name = declared.dtype_for(param.to_real(), precision)
    if name is None:
        return None
    dtype: torch.dtype = getattr(torch, name)
    if param.is_complex and not declared.is_scalar:
        return torch.promote_types(dtype, torch.float32).to_complex()
    return dtype


def scalar_state(
    value: torch.Tensor | float, param: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """A step count or the like, on its parameter's device, and of at least that dtype."""
    if not isinstance(value, torch.Tensor):
        dtype = torch.promote_types(torch.get_default_dtype(), dtype)  # as PyTorch's
        return torch.full((), float(value), dtype=dtype, device=param.device)
    return value.to(param.device, torch.promote_types(value.dtype, dtype))


def new_state(
    declared: _core.StateList, first: float, param: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """0-d, a factor, or of the parameter's layout and sharding."""
    if declared.is_scalar:
        return scalar_state(first, param, dtype)
    if declared.starts_as_parameter:
        return param.detach().to(dtype)
    if declared.is_factor:
        return torch.full(declared.shape_for(param.shape), first, dtype=dtype, device=param.device)
    state = torch.zeros_like(param, dtype=dtype)
    if first != 0:
        as_real(local(state)).fill_(first)
    return state


def unmake(states: dict[torch.Tensor, dict[str, Any]], made: Iterable[Made]) -> None:
    """Takes back what a step has made. State that has been loaded since then stays."""
    for param, state, key in made:
        state.pop(key, None)
        if not state and states.get(param) is state:
            del states[param]


def without(saved: dict[Any, dict[str, Any]], made: Iterable[Made]) -> dict[Any, dict[str, Any]]:
    """The state of a checkpoint, as `unmake` would have left it."""
    dropped = {(id(state), key) for _, state, key in made}
    kept = {
        name: {key: x for key, x in state.items() if (id(state), key) not in dropped}
        for name, state in saved.items()
    }
    return {name: state for name, state in kept.items() if state}
