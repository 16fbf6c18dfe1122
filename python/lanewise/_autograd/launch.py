"""Runs a kernel, or adds it to a compiler's trace if its tensors are stand-ins.

A traced call allocates its results with PyTorch's own functions, and one operator fills them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lanewise import _interop
from lanewise._autograd.outline import AnyKernel, Outline, flatten, nest, row_of


def run(
    kernel: AnyKernel, arguments: Sequence[Any], out: Any = None, skip_if: Any = None
) -> list[Any]:
    """Gives a tensor, or a list, for each result."""
    results = kernel._native(arguments, out, skip_if)
    return list(results) if isinstance(results, tuple) else [] if results is None else [results]


def empty_for(inputs: list[Any], models: list[Any], dtype: torch.dtype) -> torch.Tensor:
    """Of the shape that `inputs` broadcast to, in the order of the first model that fills it."""
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    for model in models:
        if isinstance(model, torch.Tensor):
            whole = model.detach().expand(shape)
            if all(step != 0 or n <= 1 for n, step in zip(shape, whole.stride(), strict=True)):
                return torch.empty_like(whole, dtype=dtype)
    return tensors[0].new_empty(shape, dtype=dtype)


def launch(
    outline: Outline, arguments: list[Any], out: Sequence[Any] = (), skip_if: Any = None
) -> list[Any]:
    """`out` is empty, or has a place or None for each result."""
    tensors = [x for x in flatten(arguments)[0] if isinstance(x, torch.Tensor)]
    if not any(map(_interop.is_fake, tensors)):
        return run(outline.kernel, arguments, out=tuple(out) or None, skip_if=skip_if)

    name, count = outline.kernel.__name__, len(outline.results)
    if out and len(out) != count:
        raise ValueError(f"{name}: out has {len(out)} places, but the kernel has {count} results")
    places = list(out or [None] * count)
    for k, place in enumerate(places):
        if place is not None:
            continue
        if skip_if is not None or any(recording.may_skip for recording in outline.recordings):
            raise ValueError(f"{name}: a call that may be skipped needs out=")
        places[k] = _new_result(outline, arguments, k, tensors[0])
    _trace(outline, arguments, places, skip_if)
    return places


def _new_result(outline: Outline, arguments: list[Any], k: int, like: torch.Tensor) -> Any:
    if outline.results[k] != "elements":
        shape = () if outline.results[k] == "total" else (outline.rows,)
        return like.new_empty(shape, dtype=outline.dtypes(0)[k])
    inputs = arguments[: len(outline.kernel._tensors)]
    rows = [row_of(inputs, row) for row in range(outline.rows)]
    made = [empty_for(row, row, outline.dtypes(i)[k]) for i, row in enumerate(rows)]
    return made if outline.is_list else made[0]


class _Operand(NamedTuple):
    """An argument that the operator supplies."""

    source: str
    place: int


# What the operator's key stands for: a kernel, and its flattened arguments, skip_if and results.
_launches: dict[str, tuple[AnyKernel, list[Any], tuple[int | None, ...]]] = {}
_serials = itertools.count()


def _trace(outline: Outline, arguments: list[Any], places: list[Any], skip_if: Any) -> None:
    written, _ = flatten([arguments[slot] for slot in sorted(outline.written)] + places)
    written = list({id(x): x for x in written if isinstance(x, torch.Tensor)}.values())
    written_at = {id(x): place for place, x in enumerate(written)}
    given: dict[str, list[Any]] = {"read": [], "sizes": []}

    def operand(leaf: Any) -> Any:
        if id(leaf) in written_at:
            return _Operand("written", written_at[id(leaf)])
        if not isinstance(leaf, (torch.Tensor, torch.SymInt)):
            return float(leaf) if isinstance(leaf, torch.SymFloat) else leaf
        source = "read" if isinstance(leaf, torch.Tensor) else "sizes"
        given[source].append(leaf)
        return _Operand(source, len(given[source]) - 1)

    leaves, lengths = flatten([*arguments, skip_if, *places])
    key = f"{outline.kernel.__name__}#{next(_serials)}"
    _launches[key] = outline.kernel, list(map(operand, leaves)), lengths
    torch.ops.lanewise.launch(key, given["read"], written, given["sizes"])


def _launch(key: str, read: list[Any], written: list[Any], sizes: list[int]) -> None:
    kernel, leaves, lengths = _launches[key]
    given = {"read": read, "written": written, "sizes": sizes}
    everything = nest(
        (given[x.source][x.place] if isinstance(x, _Operand) else x for x in leaves), lengths
    )
    count = len(kernel._tensors) + len(kernel._scalars)
    skip_if, *places = everything[count:]
    # An exported graph has no backward pass, so there the kernel refuses what requires grad.
    run(kernel, everything[:count], out=tuple(places) or None, skip_if=skip_if)


_library = torch.library.Library("lanewise", "FRAGMENT")
_library.define(
    "launch(str key, Tensor[] read, Tensor(a!)[] written, SymInt[] sizes) -> ()",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("launch", _launch, "CompositeExplicitAutograd")
_library.impl("launch", lambda *_: None, "Meta")
