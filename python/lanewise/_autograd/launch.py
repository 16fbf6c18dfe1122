"""Adds a launch to a compiler's trace, whose tensors are stand-ins.

The engine outlines the call at sample sizes. PyTorch's own functions then make its results at the
real ones, which may be symbols; and one operator fills them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lanewise import _core
from lanewise._autograd.arguments import Lengths, entry, flatten, mapped, nest


def _sample(number: Any) -> Any:
    """The value that a symbol has in this trace, without a guard on it."""
    if not isinstance(number, (torch.SymInt, torch.SymFloat)):
        return number
    return 2 if number.node.hint is None else number.node.hint


def _described(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return _sample(x)
    return _core.Described(list(map(_sample, x.shape)), list(map(_sample, x.stride())), x.dtype)


class Trace:
    """A checked call. `out` is empty, or has a place or None for each result."""

    def __init__(
        self,
        formula: _core.Formula,
        arguments: list[Any],
        out: Sequence[Any] = (),
        skip_if: Any = None,
    ) -> None:
        self._formula, self._arguments, self._out, self._skip_if = formula, arguments, out, skip_if
        self._device = next(
            x.device for x in flatten([*arguments, *out])[0] if isinstance(x, torch.Tensor)
        )
        self.outline = _core.outline(
            formula, mapped(_described, arguments), mapped(_described, out), _described(skip_if)
        )

    def without_values(self, x: torch.Tensor) -> torch.Tensor:
        return x.new_empty_strided(x.shape, (0,) * x.ndim)

    def layout(self, item: int) -> torch.Tensor:
        """A tensor in the memory order that the launch follows."""
        return self._empty(self._shape(item), self.outline.leader_order(item), "uint8")

    def launch(self) -> list[Any]:
        """Gives a tensor, or a list, for each result."""
        results = list(self._out or [None] * self.outline.results)
        places = list(results)
        for k, given in enumerate(results):
            if given is not None:
                continue
            is_list = self.outline.is_list(k)
            recipes = [
                self.outline.recipe(k, i) for i in range(self.outline.items if is_list else 1)
            ]
            made = [self._new(recipe, item) for item, recipe in enumerate(recipes)]
            # Two gradients may be one tensor, which only the first has a place for.
            every = [
                entry(results[recipe["same_as"]], item) if "same_as" in recipe else x
                for item, (recipe, x) in enumerate(zip(recipes, made, strict=True))
            ]
            places[k], results[k] = (made, every) if is_list else (made[0], every[0])
        written = [x for slot, x in enumerate(self._arguments) if self.outline.writes(slot)]
        _add_operator(self._formula, self._arguments, self._skip_if, places, written)
        return results

    def _shape(self, item: int) -> Any:
        inputs = (entry(self._arguments[slot], item) for slot in self.outline.inputs(item))
        return torch.broadcast_shapes(*(x.shape for x in inputs if isinstance(x, torch.Tensor)))

    def _empty(self, shape: Sequence[Any], order: Sequence[int], dtype: str) -> torch.Tensor:
        return torch.empty_permuted(
            shape, tuple(order), dtype=getattr(torch, dtype), device=self._device
        )

    def _new(self, recipe: dict[str, Any], item: int) -> Any:
        if "dtype" not in recipe:
            return None
        if "like" in recipe:
            shape = entry(self._arguments[recipe["like"]], item).shape
        elif "sides" in recipe:
            pairs = zip(self._shape(item), recipe["sides"], strict=True)
            shape = [(size + side - 1) // side if side else 1 for size, side in pairs]
        else:
            shape = recipe["shape"]
        return self._empty(shape, recipe["order"], recipe["dtype"])


class _Operand(NamedTuple):
    """An argument that the operator supplies."""

    source: str
    place: int


# What the operator's key stands for: a kernel, and its flattened arguments, skip_if and results.
_launches: dict[str, tuple[_core.Formula, list[Any], Lengths]] = {}
_serials = itertools.count()


def _add_operator(
    formula: _core.Formula,
    arguments: list[Any],
    skip_if: Any,
    places: list[Any],
    assigned: list[Any],
) -> None:
    written = list(
        {id(x): x for x in flatten(assigned + places)[0] if isinstance(x, torch.Tensor)}.values()
    )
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
    key = f"{formula.name}#{next(_serials)}"
    _launches[key] = formula, list(map(operand, leaves)), lengths
    torch.ops.lanewise.launch(key, given["read"], written, given["sizes"])


def _launch(key: str, read: list[Any], written: list[Any], sizes: list[int]) -> None:
    formula, leaves, lengths = _launches[key]
    given = {"read": read, "written": written, "sizes": sizes}
    everything = nest(
        (given[x.source][x.place] if isinstance(x, _Operand) else x for x in leaves), lengths
    )
    count = len(formula.parameters)
    skip_if, *places = everything[count:]
    # An exported graph has no backward pass, so there the kernel refuses what requires grad.
    formula.launch(everything[:count], tuple(places) or None, skip_if)


_library = torch.library.Library("lanewise", "FRAGMENT")
_library.define(
    "launch(str key, Tensor[] read, Tensor(a!)[] written, SymInt[] sizes) -> ()",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("launch", _launch, "CompositeExplicitAutograd")
_library.impl("launch", lambda *_: None, "Meta")
