"""Loading an optimizer's state with all its digits, or else not at all."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from lanewise import _core
from lanewise.torch._sharding import local, placements
from lanewise.torch._state import dtype_for, scalar_state
from lanewise.torch._support import in_memory_order

if TYPE_CHECKING:
    from lanewise.torch._optimizer import FusedOptimizer, Group

_KEEPS_ALL = _core.Precision(rounding="stochastic", master_weights=True)


def _check_tensor(where: str, value: Any, param: torch.Tensor, dtype: torch.dtype | None) -> None:
    """Without a `dtype`, any float will do."""
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"{where} is a {type(value).__name__}, but must be a tensor")
    if value.shape != param.shape:
        raise ValueError(
            f"{where} has shape {tuple(value.shape)}, "
            f"but its parameter has shape {tuple(param.shape)}"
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


class _Fitter:
    """Turns saved values into state that a step can write to."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        layout = optimizer._layout()
        self._precision, self._others = layout.precision, optimizer.other_state_keys
        self._declared = {each.name: each for each in reversed(layout.lists)}
        self._addresses: set[int] = set()

    def fitted(self, where: str, key: str, value: Any, param: torch.Tensor) -> Any:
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


def _needed(optimizer: FusedOptimizer, where: str, group: Group) -> list[_core.StateList]:
    try:
        optimizer._hyperparameters(group)
        lists = [each for each in optimizer._layout().used_by(group) if each.is_the_rules]
    except KeyError as missing:
        raise ValueError(f"{where} lacks {missing}") from None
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
        others, fitter = dict(checkpoint["state"]), _Fitter(optimizer)
        # PyTorch refuses groups of other sizes itself.
        saved_groups, groups = checkpoint["param_groups"], optimizer.param_groups
        if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in groups]:
            return checkpoint
        for saved_group, group in zip(saved_groups, groups, strict=True):
            for name, param in zip(saved_group["params"], group["params"], strict=True):
                if name in others:
                    where = labels[param] = f"{call}: state[{name!r}]"
                    loaded[param] = {
                        key: fitter.fitted(f"{where}[{key!r}]", key, value, param)
                        for key, value in others.pop(name).items()
                        if value is not None
                    }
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
        except Exception:
            vars(optimizer).update(before)
            raise
        optimizer.state.update(loaded)

    with (
        optimizer.register_load_state_dict_pre_hook(take),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        yield
