"""lanewise::launch, the one operator by which a graph runs any kernel."""

from __future__ import annotations

import functools
from typing import Any

import torch

from lanewise import _core
from lanewise._autograd import keys
from lanewise._autograd.arguments import flatten, nest
from lanewise._autograd.outline import outline_of

#: A kernel that only graphs refer to lives while it has one of this many recent launches.
_KEPT_LAUNCHES = 1024


class _Launch:
    """What a key stands for in this process."""

    def __init__(self, text: str) -> None:
        self._key = keys.parse(text)
        self._leaves = list(map(keys.from_literal, self._key.leaves))
        #: By the operands' dtypes, since the digest says nothing of a body at other dtypes.
        self.formulas: dict[tuple[torch.dtype, ...], _core.Formula] = {}

    def run(self, read: list[Any], written: list[Any], sizes: list[int]) -> None:
        given = {"read": read, "written": written, "sizes": sizes}
        everything = nest(
            [given[x[0]][x[1]] if type(x) is tuple else x for x in self._leaves], self._key.lengths
        )
        dtypes = _dtypes(read, written)
        formula = self.formulas.get(dtypes)
        if formula is None:
            formula = self.formulas[dtypes] = self._find(everything)
        arguments, places, skip_if = self._split(everything)
        # An exported graph has no backward pass, so there the kernel refuses what requires grad.
        formula.launch(arguments, tuple(places) or None, skip_if)

    def _split(self, everything: list[Any]) -> tuple[list[Any], list[Any], Any]:
        count = self._key.parameters
        return everything[:count], everything[count + 1 :], everything[count]

    def _find(self, everything: list[Any]) -> _core.Formula:
        key, cause = self._key, None
        why = "this process has none of that name; import the module that defines it"
        for root in keys.candidates(key):
            if key.choices is not None:  # a built-in means the same in every release
                return _core.derive(root, key.derivation)
            why = (
                "each one of that name in this process computes something else, at least for these "
                "dtypes; define it as it was, or export the graph again"
            )
            try:
                formula = _core.derive(root, key.derivation)
                if len(formula.parameters) != key.parameters:
                    continue
                if keys.digest(outline_of(formula, *self._split(everything))) == key.digest:
                    return formula
            except Exception as error:  # another kernel's body may raise anything
                cause = error
        raise RuntimeError(
            f"{key.name}: the graph was made with the kernel {key.digest}, but {why}"
        ) from cause


_launch_for = functools.lru_cache(_KEPT_LAUNCHES)(_Launch)


def _dtypes(read: list[Any], written: list[Any]) -> tuple[torch.dtype, ...]:
    return tuple([x.dtype for x in read + written])


def add_to_trace(
    formula: _core.Formula,
    outline: _core.Outline,
    arguments: list[Any],
    places: list[Any],
    skip_if: Any,
) -> None:
    assigned = [x for slot, x in enumerate(arguments) if outline.writes(slot)]
    written = list(
        {id(x): x for x in flatten(assigned + places)[0] if isinstance(x, torch.Tensor)}.values()
    )
    written_at = {id(x): place for place, x in enumerate(written)}
    given: dict[str, list[Any]] = {"read": [], "sizes": []}

    def operand(leaf: Any) -> Any:
        if id(leaf) in written_at:
            return "written", written_at[id(leaf)]
        if not isinstance(leaf, (torch.Tensor, torch.SymInt)):
            return keys.to_literal(float(leaf) if isinstance(leaf, torch.SymFloat) else leaf)
        source = "read" if isinstance(leaf, torch.Tensor) else "sizes"
        given[source].append(leaf)
        return source, len(given[source]) - 1

    leaves, lengths = flatten([*arguments, skip_if, *places])
    key = str(keys.make(formula, outline, map(operand, leaves), lengths))
    _launch_for(key).formulas[_dtypes(given["read"], written)] = formula
    torch.ops.lanewise.launch(key, given["read"], written, given["sizes"])


_library = torch.library.Library("lanewise", "FRAGMENT")
_library.define(
    "launch(str key, Tensor[] read, Tensor(a!)[] written, SymInt[] sizes) -> ()",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("launch", lambda key, *rest: _launch_for(key).run(*rest), "CompositeExplicitAutograd")
_library.impl("launch", lambda *_: None, "Meta")
