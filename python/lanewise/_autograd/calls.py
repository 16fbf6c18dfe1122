"""The way in for a call that needs PyTorch."""

from __future__ import annotations

import functools
from typing import Any

import torch

from lanewise import _core, _interop
from lanewise._autograd.function import apply, refuse_other_modes, requires_grad, snapshot
from lanewise._autograd.outline import Derived, flatten, nest


@functools.cache
def _kernel_of(name: str, formula: _core.Formula) -> Derived:
    return Derived(name, formula.tensors, formula.scalars, formula.trace)


def _listed(argument: Any) -> Any:
    return list(argument) if isinstance(argument, tuple) else argument


def _on_one_device(arguments: list[Any]) -> list[Any]:
    """As in PyTorch, a 0-d CPU tensor may stand beside tensors on another device."""
    leaves, lengths = flatten(arguments)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    device = next((x.device for x in tensors if not x.is_cpu), None)
    if device is None:
        return arguments
    for place, x in enumerate(leaves):
        if isinstance(x, torch.Tensor) and x.is_cpu and x.ndim == 0:
            leaves[place] = x.to(device) if requires_grad(x) or _interop.is_fake(x) else x.item()
    return nest(leaves, lengths)


def call(
    operation: Any, formula: _core.Formula, given: list[Any], out: Any, skip_if: Any, in_place: bool
) -> Any:
    """`given` has an object for each of the kernel's parameters."""
    is_builtin = isinstance(operation, _core.Function)
    kernel = _kernel_of(operation.__name__, formula) if is_builtin else operation
    arguments = _on_one_device(list(map(_listed, given)))
    if in_place:
        _apply_in_place(kernel, arguments)
        return given[0]
    is_several = isinstance(out, tuple) and not is_builtin
    places = list(map(_listed, out if is_several else [] if out is None else [out]))
    results = apply(kernel, arguments, places, skip_if)
    if out is not None and not is_several:
        return out
    return tuple(results) if len(results) > 1 or is_several else next(iter(results), None)


def _apply_in_place(kernel: Derived, arguments: list[Any]) -> None:
    """The backward pass needs x as it was, so the kernel runs on a copy."""
    name, leaves = kernel.__name__, flatten(arguments)[0]
    refuse_other_modes(name, leaves)
    if not any(map(requires_grad, leaves)):
        apply(kernel, arguments, arguments[:1])
        return
    targets, lengths = flatten(arguments[:1])
    copies = nest((snapshot(x) if isinstance(x, torch.Tensor) else x for x in targets), lengths)
    results = flatten(apply(kernel, copies + arguments[1:]))[0]
    if len(results) != len(targets):
        raise ValueError(f"{name}: x is written, so it must be a list of {len(results)} tensors")
    for place, (x, y) in enumerate(zip(targets, results, strict=True)):
        label = f"{name}: x" + ("" if lengths[0] is None else f"[{place}]")
        if not isinstance(x, torch.Tensor) or x.is_floating_point() < y.is_floating_point():
            raise TypeError(f"{label} must be a tensor that can hold {y.dtype}")
        if x.requires_grad and (x if x._base is None else x._base).is_leaf:
            raise ValueError(f"{label} is a leaf that requires grad, so it cannot change in place")
        if x.shape != y.shape:
            raise ValueError(
                f"{label} has shape {tuple(x.shape)}, but the result has shape {tuple(y.shape)}"
            )
    for x, y in zip(targets, results, strict=True):
        x.copy_(y)
