"""What the engine makes of a call whose tensors have no memory here: stand-ins, and DTensors.

The engine outlines the call at sample sizes, and says how its shapes follow from the real ones,
which may be symbols.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lanewise import _core
from lanewise._autograd.arguments import entry, mapped


def _sample(number: Any) -> Any:
    """The value that a symbol has in this trace, without a guard on it."""
    if not isinstance(number, (torch.SymInt, torch.SymFloat)):
        return number
    return 2 if number.node.hint is None else number.node.hint


def _shape(x: torch.Tensor) -> Any:
    """In the engine's elements, of which PyTorch's float4 holds two."""
    if x.dtype != torch.float4_e2m1fn_x2:
        return x.shape
    *outer, pairs = x.shape or (1,)
    return (*outer, 2 * pairs)


def _described(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return _sample(x)
    strides = list(map(_sample, x.stride()))
    if x.dtype == torch.float4_e2m1fn_x2:
        strides = [2 * stride for stride in strides[:-1]] + [1]
    return _core.Described(list(map(_sample, _shape(x))), strides, x.dtype)


def outline_of(
    formula: _core.Formula, arguments: list[Any], out: Sequence[Any] = (), skip_if: Any = None
) -> _core.Outline:
    """Checks a call. `out` is empty, or has a place or None for each result."""
    return _core.outline(
        formula, mapped(_described, arguments), mapped(_described, out), _described(skip_if)
    )


def item_shape(outline: _core.Outline, arguments: list[Any], item: int) -> Any:
    inputs = (entry(arguments[slot], item) for slot in outline.inputs(item))
    shapes = [_shape(x) for x in inputs if isinstance(x, torch.Tensor)]
    if outline.reshaped_slot(item) >= 0:
        return shapes[0]
    if not outline.has_parts(item):
        return torch.broadcast_shapes(*shapes)
    # The engine has planned for these very widths, and int() makes a compiler guard on them.
    widest = max(int(shape[-1]) for shape in shapes if shape)
    return (*torch.broadcast_shapes(*(shape[:-1] for shape in shapes)), widest)


def result_shape(
    outline: _core.Outline, arguments: list[Any], item: int, recipe: dict[str, Any]
) -> Any:
    if "like" in recipe:
        return entry(arguments[recipe["like"]], item).shape
    if "sides" not in recipe:
        return recipe["shape"]
    shape = item_shape(outline, arguments, item)
    if "width" in recipe:
        shape = (*shape[:-1], recipe["width"])
    pairs = zip(shape, recipe["sides"], strict=True)
    return [(size + side - 1) // side if side else 1 for size, side in pairs]
