"""The dtypes and first values of an optimizer's state."""

from __future__ import annotations

from typing import Any

import torch

from lanewise._interop import dtype_name
from lanewise.torch._sharding import local
from lanewise.torch._support import as_real

TRAINABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

#: By a parameter's dtype: the key and the dtype of what completes it to float32.
MASTERS = {
    torch.float16: ("master", torch.float32),
    torch.bfloat16: ("master_remainder", torch.int16),
}


def parse_state_dtype(optimizer: str, given: Any) -> torch.dtype | None:
    if given is None:
        return None
    found: torch.dtype | None = getattr(
        torch, given if isinstance(given, str) else dtype_name(given), None
    )
    if found not in TRAINABLE:
        raise ValueError(
            f"{optimizer}: state_dtype is {given!r}, "
            "but must be float16, bfloat16, float32 or float64"
        )
    return found


def scalar_state(value: torch.Tensor | float, param: torch.Tensor) -> torch.Tensor:
    """A step count or the like, on its parameter's device. 16 bits would stop counting."""
    if not isinstance(value, torch.Tensor):
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        return torch.full((), float(value), dtype=dtype, device=param.device)
    return value.to(param.device, torch.promote_types(value.dtype, torch.float32))


def tensor_state(
    value: float, param: torch.Tensor, dtype: torch.dtype | None, has_master: bool
) -> torch.Tensor:
    """State of the parameter's layout and sharding."""
    if dtype is None:
        dtype = param.dtype.to_real()
        # float16 cannot hold a squared gradient.
        if dtype == torch.float16 or (dtype == torch.bfloat16 and has_master):
            dtype = torch.float32
    if param.is_complex():
        dtype = torch.promote_types(dtype, torch.float32).to_complex()
    state = torch.zeros_like(param, dtype=dtype)
    if value != 0:
        as_real(local(state)).fill_(value)
    return state


def add_master(state: dict[str, Any], param: torch.Tensor) -> None:
    key, dtype = MASTERS.get(param.dtype, (None, None))
    if key == "master" and key not in state:
        state[key] = param.detach().to(dtype)
    elif key is not None and key not in state:
        state[key] = torch.zeros_like(param, dtype=dtype)


def drop_stale_master(state: dict[str, Any], param: torch.Tensor) -> None:
    """One from before a change of the parameter's dtype, which no checkpoint may hold."""
    for dtype, (key, _) in MASTERS.items():
        if dtype != param.dtype:
            state.pop(key, None)
