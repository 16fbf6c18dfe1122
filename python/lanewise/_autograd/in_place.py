"""An in-place twin under autograd. The backward pass needs x as it was, so it runs on a copy."""

from __future__ import annotations

from typing import Any

import torch

from lanewise import _core, _interop
from lanewise._autograd import calls
from lanewise._autograd.arguments import flatten, labelled, mapped
from lanewise._autograd.outline import outline_of


def _why_autograd_refuses(x: torch.Tensor) -> str | None:
    if x.requires_grad and (x if x._base is None else x._base).is_leaf:
        return "is a leaf that requires grad"
    if x.is_inference():
        return "was made in inference mode"
    autograd: Any = torch._C._autograd
    if x._is_view() and autograd._get_creation_meta(x) != autograd.CreationMeta.DEFAULT:
        return "is a view that autograd cannot follow, such as one of several that one call gave"
    return None


def call(formula: _core.Formula, twin: _core.Formula, given: list[Any]) -> Any:
    """`twin` assigns to its first argument what `formula` returns."""
    arguments = calls.accepted(twin, given)
    leaves = flatten(arguments)[0]
    if not any(map(calls.requires_grad, leaves)):
        calls.apply(twin, arguments)
        return given[0]

    # Every refusal comes before the first copy. The twin's own are the engine's.
    if calls.is_traced(leaves) or any(map(_interop.is_sharded, leaves)):
        outline_of(twin, arguments)
    else:
        twin.check(arguments)
    for label, x in labelled(twin.parameters[:1], arguments[:1]):
        if why := _why_autograd_refuses(x):
            raise ValueError(f"{twin.name}: {label} {why}, so it cannot change in place")
    results = calls.apply(formula, mapped(calls.snapshot, arguments[:1]) + arguments[1:])
    for x, y in zip(flatten(arguments[:1])[0], flatten(results)[0], strict=True):
        x.copy_(y)
    return given[0]
