"""PyTorch's tensors for the state that a rule declares."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from lanewise import _core
from lanewise._interop import dtype_name, torch_dtype
from lanewise._state_layout import Coding, StateLayout
from lanewise.torch import _coded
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
    dtype: torch.dtype = torch_dtype(name)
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


def recode(layout: StateLayout, coding: Coding, param: torch.Tensor, state: dict[str, Any]) -> None:
    """Gives a state that exists the form that the options ask for."""
    plain, codes, scales = (each.name for each in coding)
    if layout.is_coded(coding, param.dim()):
        if state.get(plain) is not None:
            state |= _coded.encoded(coding, param, local(state[plain]).__getitem__)
        state.pop(plain, None)
    elif codes in state:
        dtype = dtype_for(coding.plain, param.dtype, layout.precision)
        state[plain] = _coded.decoded(coding, state, param, dtype or param.dtype)
        del state[codes], state[scales]


def make(
    layout: StateLayout,
    group: Mapping[str, Any],
    params: list[torch.Tensor],
    states: Mapping[torch.Tensor, dict[str, Any]],
    made: list[Made],
) -> None:
    """Makes the state that these parameters lack, and adds it to `made`."""
    codings = {coding.plain.name: coding for coding in layout.codings}
    # In PyTorch's order, the scalars first.
    for declared in sorted(layout.used_by(group), key=lambda each: not each.is_scalar):
        key, is_scalar, coding = declared.name, declared.is_scalar, codings.get(declared.name)
        for param in () if declared.is_coded else params:
            state = states[param]
            if coding is not None:
                recode(layout, coding, param, state)
            elif not declared.suits_rank(param.dim(), layout.precision):
                continue
            found = state.get(key)  # PyTorch's SGD has None for none
            if (found is not None and not is_scalar) or (coding and coding.codes.name in state):
                continue
            if (dtype := dtype_for(declared, param.dtype, layout.precision)) is None:
                continue
            if found is not None:
                state[key] = scalar_state(found, param, dtype)
                continue
            first = float(
                group[declared.first] if isinstance(declared.first, str) else declared.first
            )
            if coding is not None and layout.is_coded(coding, param.dim()):
                new = _coded.encoded(coding, param, _coded.constant_rows(first, param))
            else:
                new = {key: new_state(declared, first, param, dtype)}
            state |= new
            made.extend((param, state, each) for each in new)


def drop_stale_masters(
    layout: StateLayout, params: list[torch.Tensor], states: Mapping[torch.Tensor, dict[str, Any]]
) -> None:
    """Those from before a change of a parameter's dtype, which no checkpoint may hold."""
    for master in (each for each in layout.lists if each.is_master):
        for param in params:
            state = states.get(param, {})
            if master.name in state and not dtype_for(master, param.dtype, layout.precision):
                del state[master.name]


@contextlib.contextmanager
def restored_on_error(
    states: dict[torch.Tensor, dict[str, Any]], params: Iterable[torch.Tensor]
) -> Iterator[None]:
    """Puts back the tensors that were these parameters' state, and drops any others."""
    before = {param: dict(states[param]) if param in states else None for param in params}
    try:
        yield
    except Exception:
        for param, state in before.items():
            if state is None:
                states.pop(param, None)
            else:
                states[param].clear()
                states[param].update(state)
        raise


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
