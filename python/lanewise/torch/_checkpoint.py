"""Loading an optimizer's state with all its digits, or else not at all."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from lanewise import _core
from lanewise._state_layout import Coding
from lanewise.torch import _bitsandbytes, _coded, _remainders
from lanewise.torch._sharding import local, placements
from lanewise.torch._state import dtype_for, recode, scalar_state
from lanewise.torch._support import in_memory_order

if TYPE_CHECKING:
    from lanewise.torch._optimizer import FusedOptimizer
    from lanewise.torch._options import Group

_KEEPS_ALL = _core.Precision(rounding="stochastic", master_weights=True)


def _check_tensor(
    where: str,
    value: Any,
    param: torch.Tensor,
    dtype: torch.dtype | None,
    shape: tuple[int, ...] | None = None,
) -> None:
    """Without a `dtype`, any float will do. The shape is by default the parameter's."""
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"{where} is a {type(value).__name__}, but must be a tensor")
    if value.shape != (param.shape if shape is None else shape):
        raise ValueError(
            f"{where} has shape {tuple(value.shape)}, "
            f"but its parameter has shape {tuple(param.shape)}"
            + ("" if shape in (None, param.shape) else f", which needs {shape}")
        )
    if value.is_meta and not param.is_meta:
        raise ValueError(f"{where} is on the meta device, so it has no values")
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


def _check_factor(where: str, value: Any, shape: list[int], param: torch.Tensor) -> None:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        raise ValueError(f"{where} must be a tensor of floats")
    if list(value.shape) != shape:
        raise ValueError(f"{where} has shape {tuple(value.shape)}, but needs {tuple(shape)}")
    if value.is_meta and not param.is_meta:
        raise ValueError(f"{where} is on the meta device, so it has no values")


def _check_scalar(where: str, value: Any, is_count: bool) -> None:
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(f"{where} has shape {tuple(value.shape)}, but must have one element")
        if value.is_meta or not (is_count or value.is_complex()):
            return
        value = value.item()
    if not isinstance(value, (int, float)):
        raise ValueError(f"{where} is a {type(value).__name__}, but must be a number")
    if is_count and not 0 <= value < math.inf:
        raise ValueError(f"{where} is {value}, but must be finite and not negative")


def _check_codes(where: str, state: dict[str, Any], param: torch.Tensor, coding: Coding) -> None:
    """Also refuses the bytes that no step writes, as a sign of damage."""
    if param.dim() < 2 or param.is_complex():
        raise ValueError(f"{where} has {coding.codes.name!r}, but such a parameter has no codes")
    if coding.plain.name in state:
        raise ValueError(f"{where} has both {coding.plain.name!r} and its codes")
    for each in coding.codes, coding.scales:
        if each.name not in state:
            raise ValueError(f"{where} lacks {each.name!r}")
        shape = tuple(each.shape_for(param.shape))
        _check_tensor(f"{where}[{each.name!r}]", state[each.name], param, torch.uint8, shape)
        if state[each.name].layout != torch.strided:
            raise ValueError(f"{where}[{each.name!r}] is sparse, but must be dense")
    codes, scales = local(state[coding.codes.name]), local(state[coding.scales.name])
    if codes.numel() == 0 or codes.is_meta or scales.is_meta:
        return
    if scales.min() == 0:
        raise ValueError(f"{where}[{coding.scales.name!r}] holds a byte of 0, which is no scale")
    is_signed = not coding.plain.may_hold_squares
    if is_signed and (codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F):
        raise ValueError(f"{where}[{coding.codes.name!r}] holds a NaN, which is no code")


class _Fitter:
    """Turns saved values into state that a step can write to."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        layout = self._layout = optimizer._layout()
        self._precision, self._others = layout.precision, optimizer.other_state_keys
        self._declared = {each.name: each for each in reversed(layout.lists)}
        self._addresses: set[int] = set()

    def fitted_state(self, where: str, saved: Any, param: torch.Tensor) -> dict[str, Any]:
        if not isinstance(saved, Mapping):
            raise ValueError(f"{where} is a {type(saved).__name__}, but must be a dict")
        left = {key: value for key, value in saved.items() if value is not None}
        state: dict[str, Any] = {}
        for coding in self._layout.codings:
            state |= self._take_coded(where, left, param, coding)
        return {k: self.fitted(f"{where}[{k!r}]", k, x, param) for k, x in left.items()} | state

    def _take_coded(
        self, where: str, left: dict[str, Any], param: torch.Tensor, coding: Coding
    ) -> dict[str, Any]:
        """Takes a state out of `left`, if it has 8 bits there or is to have them here."""
        plain, codes, scales = (each.name for each in coding)
        is_coded = self._layout.is_coded(coding, param.dim())
        if codes in left or scales in left:
            _check_codes(where, left, param, coding)
            state = {key: left.pop(key) for key in (codes, scales)}
            if is_coded:
                return {key: self._writable(x.to(param.device)) for key, x in state.items()}
            recode(self._layout, coding, param, state)
            return state
        if plain not in left or not is_coded:
            return {}
        value = left.pop(plain)
        if isinstance(value, _bitsandbytes.Quantized):
            return _coded.encoded(coding, param, value.rows)
        _check_tensor(f"{where}[{plain!r}]", value, param, None)
        return _coded.encoded(coding, param, local(value).to_dense().__getitem__)

    def fitted(self, where: str, key: str, value: Any, param: torch.Tensor) -> Any:
        if isinstance(value, _bitsandbytes.Quantized):
            value = value.whole()
        declared = self._declared.get(key)
        # A master or a count that this optimizer does not keep has a dtype all the same.
        dtype = declared and (
            dtype_for(declared, param.dtype, self._precision)
            or dtype_for(declared, param.dtype, _KEEPS_ALL)
        )
        if declared is None or dtype is None:
            if key not in self._others:
                raise ValueError(
                    f"{where} is state that this optimizer cannot use for a {param.dtype}"
                )
            return value.to(param.device) if isinstance(value, torch.Tensor) else value
        if declared.is_scalar:
            _check_scalar(where, value, is_count=key == "step")
            return self._writable(scalar_state(value, param, dtype))
        if declared.is_master and not declared.is_kept(self._precision):
            raise ValueError(f"{where} needs an optimizer with master_weights=True")
        if dtype == torch.int16 and getattr(value, "dtype", None) == torch.int32:
            value = _remainders.narrowed(where, value)
        if declared.is_the_rules and not declared.suits_rank(param.dim(), self._precision):
            raise ValueError(f"{where} is not for a parameter of shape {tuple(param.shape)}")
        if declared.is_factor:
            _check_factor(where, value, declared.shape_for(param.shape), param)
        else:
            _check_tensor(where, value, param, dtype if declared.is_master else None)
        # Narrower state would stall where this optimizer's own does not. Wider state stays.
        if value.dtype != dtype:
            dtype = torch.promote_types(value.dtype, dtype) if value.itemsize > 1 else dtype
        return self._writable(value.to(param.device, dtype))

    def _writable(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, or a copy unless each element has plain memory of its own."""
        if tensor.layout != torch.strided:
            return tensor.to_dense()
        tensor = tensor.resolve_conj().resolve_neg()
        memory = local(tensor)
        if type(memory) is not torch.Tensor or memory.numel() == 0:
            return tensor
        if memory.data_ptr() in self._addresses or not in_memory_order(memory).is_contiguous():
            return tensor.clone()
        self._addresses.add(memory.data_ptr())
        return tensor


def _from_bitsandbytes(
    call: str, optimizer: FusedOptimizer, checkpoint: dict[str, Any]
) -> dict[str, Any]:
    """The checkpoint under our names, if it is of that library."""
    layout, states, groups = optimizer._layout(), dict(checkpoint["state"]), []
    names = [coding.plain.name for coding in layout.codings]
    is_ours = any(each.name == "state1" for each in layout.lists)
    if is_ours or not names or not any(map(_bitsandbytes.is_theirs, states.values())):
        return checkpoint
    for saved, group in zip(checkpoint["param_groups"], optimizer.param_groups, strict=True):
        groups.append(_bitsandbytes.translated_group(saved, group, names[0]))
        used = [key for key in layout.keys(groups[-1]) if key in names]
        for name, param in zip(saved["params"], group["params"], strict=True):
            if name in states:
                where = f"{call}: state[{name!r}]"
                states[name] = _bitsandbytes.translated_state(where, states[name], used, param)
    return {**checkpoint, "state": states, "param_groups": groups}


def _needed(optimizer: FusedOptimizer, where: str, group: Group) -> list[_core.StateList]:
    try:
        optimizer._read_group(group)
        used = optimizer._layout().used_by(group)
    except KeyError as missing:
        raise ValueError(f"{where} lacks {missing}") from None
    lists = [each for each in used if each.is_the_rules or each.is_coded]
    return [each for each in lists if each.name not in optimizer._optional_state]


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
        # PyTorch refuses groups of other sizes itself.
        saved_groups, groups = checkpoint["param_groups"], optimizer.param_groups
        if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in groups]:
            return checkpoint
        optimizer._check_state_bits()
        checkpoint = _from_bitsandbytes(call, optimizer, checkpoint)
        others, fitter = dict(checkpoint["state"]), _Fitter(optimizer)
        for saved_group, group in zip(saved_groups, groups, strict=True):
            for name, param in zip(saved_group["params"], group["params"], strict=True):
                if name in others:
                    where = labels[param] = f"{call}: state[{name!r}]"
                    loaded[param] = fitter.fitted_state(where, others.pop(name), param)
        return {**checkpoint, "state": others}

    def put_back(_: torch.optim.Optimizer) -> None:
        """Only now do the groups of an old checkpoint have their defaults."""
        precision = optimizer._layout().precision
        try:
            for index, group in enumerate(optimizer.param_groups):
                lists = _needed(optimizer, f"{call}: param_groups[{index}]", group)
                for param in filter(loaded.get, group["params"]):
                    keys = [each.name for each in lists if each.suits_rank(param.dim(), precision)]
                    if missing := [key for key in keys if key not in loaded[param]]:
                        raise ValueError(f"{labels[param]} lacks {missing[0]!r}")
            optimizer._check_state_bits()
        except Exception:
            vars(optimizer).update(before)
            raise
        optimizer.state.update(loaded)

    with (
        optimizer.register_load_state_dict_pre_hook(take),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        yield
