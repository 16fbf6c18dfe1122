"""The way in for a call that needs PyTorch."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lanewise import _core, _interop
from lanewise._autograd.arguments import flatten, labelled, mapped
from lanewise._autograd.launch import Trace
from lanewise._kernel import Kernel

_NOT_TENSORS = numbers.Real, np.generic, torch.SymInt, torch.SymFloat, _core.Described, type(None)


@Kernel
def _snapshot(x: _core.Value) -> _core.Value:
    return x


def make_apply(name: str) -> Callable[..., Any]:
    """The `apply` of a Function with this name, less the checks that its callers have made."""
    methods = {"forward": staticmethod(_core.forward), "backward": staticmethod(_core.backward)}
    function = type(name, (torch.autograd.Function,), methods)
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def snapshot(x: torch.Tensor) -> Any:
    """A copy of what is about to be overwritten. Inductor would drop a clone, and save x itself."""
    return apply(_core.Formula(_snapshot), [x])[0] if _interop.is_fake(x) else x.clone()


def as_dense(gradient: torch.Tensor) -> torch.Tensor:
    """An incoming gradient in memory, even if PyTorch has made it sparse or negated."""
    return (gradient if gradient.layout == torch.strided else gradient.to_dense()).resolve_neg()


def requires_grad(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.requires_grad and torch.is_grad_enabled()


def is_traced(leaves: list[Any]) -> bool:
    return any(isinstance(x, torch.Tensor) and _interop.is_fake(x) for x in leaves)


def refuse_other_modes(name: str, leaves: list[Any]) -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            f"{name}: does not work under torch.func's transforms, such as vmap and grad; "
            "call it on the whole batch, or use torch.autograd"
        )
    if torch.autograd.forward_ad._current_level >= 0 and any(
        isinstance(leaf, torch.Tensor) and _interop.has_tangent(leaf) for leaf in leaves
    ):
        raise NotImplementedError(f"{name}: has no forward-mode derivative")


def accepted(formula: _core.Formula, arguments: list[Any]) -> list[Any]:
    """Refuses what PyTorch cannot follow, and takes a 0-d CPU tensor beside others as it does."""
    for label, x in labelled(formula.parameters, arguments):
        if isinstance(x, (_core.Quantized, _core.Blocks)):
            raise TypeError(
                f"{formula.name}: {label} is a {type(x).__name__}, which autograd and "
                "torch.compile cannot take; dequantize it first"
            )
        if not isinstance(x, (torch.Tensor, *_NOT_TENSORS)):
            why = _core.why_no_tensor(x) or (
                f"is a {type(x).__name__}, but autograd and torch.compile take only PyTorch's "
                "tensors and numbers"
            )
            raise TypeError(f"{formula.name}: {label} {why}")
        if isinstance(x, torch.Tensor) and x.is_complex():
            raise TypeError(f"{formula.name}: {label} has dtype {x.dtype}, but must be real")
    leaves = flatten(arguments)[0]
    refuse_other_modes(formula.name, leaves)
    device = next((x.device for x in leaves if isinstance(x, torch.Tensor) and not x.is_cpu), None)

    def moved(x: Any) -> Any:
        if device is None or not isinstance(x, torch.Tensor) or not x.is_cpu or x.ndim > 0:
            return x
        return x.to(device) if requires_grad(x) or _interop.is_fake(x) else x.item()

    return mapped(moved, arguments)


def apply(
    formula: _core.Formula, arguments: list[Any], out: Sequence[Any] = (), skip_if: Any = None
) -> list[Any]:
    """Gives a tensor or a list for each result. `out` is empty, or has a place or None for each."""
    arguments = accepted(formula, arguments)
    places = [x for x in flatten(out)[0] if x is not None]
    refuse_other_modes(formula.name, places)
    given = zip(formula.parameters, arguments, strict=True)
    wanted = [name for name, x in given if any(map(requires_grad, flatten([x])[0]))]
    if places and (wanted or any(map(requires_grad, places))):
        raise ValueError(
            f"{formula.name}: {wanted[0] if wanted else 'out'} requires grad, but out= is not "
            "differentiable; leave out= away, or use no_grad"
        )
    leaves = [*flatten(arguments)[0], *places]
    if any(map(_interop.is_sharded, [*leaves, skip_if])):
        from lanewise._autograd import sharded

        return sharded.apply(formula, arguments, out, skip_if)
    traced = is_traced(leaves)
    trace = Trace(formula, arguments, out, skip_if) if traced else None
    if wanted:
        return formula.record(arguments, skip_if, trace)
    if trace is not None:
        return trace.launch()
    with torch.no_grad():
        results = formula.launch(arguments, tuple(out) or None, skip_if)
    return list(results) if isinstance(results, tuple) else [] if results is None else [results]


def call(formula: _core.Formula, arguments: list[Any], out: Any, skip_if: Any) -> Any:
    """What a function or a kernel returns."""
    may_be_several = isinstance(formula.owner, _core.Kernel) or (
        isinstance(formula.owner, _core.Function) and formula.owner._results != 1
    )
    is_several = isinstance(out, tuple) and may_be_several
    results = apply(
        formula, arguments, out if is_several else [] if out is None else [out], skip_if
    )
    if out is not None and not is_several:
        return out
    return tuple(results) if len(results) > 1 or is_several else next(iter(results), None)
