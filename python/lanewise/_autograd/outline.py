"""What a kernel does with arguments of given types, known without running it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from lanewise import _core
from lanewise._core import ArgumentType, Form

#: For each argument, the length of its list, or None.
Lengths = tuple[int | None, ...]
#: None, a bool, a number's dtype, or a tensor's dtype and whether it has dimensions.
Kind = None | bool | str | tuple[torch.dtype, bool]


class AnyKernel(Protocol):
    __name__: str
    _tensors: list[str]
    _scalars: list[str]

    def _native(self, arguments: Sequence[Any], out: Any, skip_if: Any) -> Any: ...
    def _recording(
        self, types: Sequence[ArgumentType], accumulator: Any, labels: Sequence[str]
    ) -> _core.Recording: ...


class Derived(_core.Kernel):
    """A kernel whose body takes its values as one list."""

    def __init__(
        self, name: str, tensors: list[str], scalars: list[str], body: Callable[[list[Any]], Any]
    ) -> None:
        super().__init__(name, tensors, scalars, {})
        self.__name__, self._tensors, self._scalars, self._run_body = name, tensors, scalars, body


def flatten(arguments: Iterable[Any]) -> tuple[list[Any], Lengths]:
    """Here and below, an argument with several entries is a list and never a tuple."""
    leaves: list[Any] = []
    lengths: list[int | None] = []
    for argument in arguments:
        if isinstance(argument, list):
            leaves += argument
            lengths.append(len(argument))
        else:
            leaves.append(argument)
            lengths.append(None)
    return leaves, tuple(lengths)


def nest(leaves: Iterable[Any], lengths: Lengths) -> list[Any]:
    rest = iter(leaves)
    return [next(rest) if n is None else list(itertools.islice(rest, n)) for n in lengths]


def row_of(arguments: Iterable[Any], row: int) -> list[Any]:
    return [argument[row] if isinstance(argument, list) else argument for argument in arguments]


def _kind(leaf: Any) -> Kind | type:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.ndim > 0
    if leaf is None or isinstance(leaf, bool):
        return leaf
    if isinstance(leaf, (float, torch.SymFloat)):
        return "float64"
    if isinstance(leaf, (int, torch.SymInt)):
        return "uint64" if isinstance(leaf, int) and leaf >= 2**63 else "int64"
    return _kind(leaf.item()) if isinstance(leaf, np.generic) else type(leaf)


def outline_of(kernel: AnyKernel, leaves: list[Any], lengths: Lengths) -> Outline:
    known: dict[Any, Outline] = vars(kernel).setdefault("_outlines", {})
    signature = lengths, tuple(map(_kind, leaves))
    outline = known.get(signature)
    if outline is None:
        if len(known) >= 256:  # lists may come in any number of lengths
            known.clear()
        outline = known[signature] = Outline(kernel, nest(signature[1], lengths))
    return outline


class Outline:
    """`kinds` has a Kind, or a list of them, for each parameter."""

    def __init__(self, kernel: AnyKernel, kinds: list[Any]) -> None:
        self.kernel, self.kinds = kernel, kinds
        self.names = kernel._tensors + kernel._scalars
        flat, self.lengths = flatten(kinds)
        #: The parameter of each flattened argument.
        self.slots = [s for s, n in enumerate(self.lengths) for _ in range(1 if n is None else n)]
        self._check(flat)

        tensors = flat[: sum(slot < len(kernel._tensors) for slot in self.slots)]
        is_wide = any(isinstance(k, tuple) and k[0] == torch.float64 for k in tensors)
        self.accumulator = "float64" if is_wide else "float32"
        distinct: dict[tuple[Kind, ...], _core.Recording] = {}
        self.by_row = []
        for row in range(self.rows):
            key = tuple(row_of(kinds, row))
            if key not in distinct:
                distinct[key] = self._record(key, row)
            self.by_row.append(distinct[key])
        self.recordings = list(distinct.values())
        self.written = {slot for recording in self.recordings for slot in recording.written}
        #: "elements", "total" or "per_tensor".
        self.results = [kind for kind, _, _ in self.recordings[0].results]
        self.result_lengths: Lengths = tuple(
            self.rows if self.is_list and kind == "elements" else None for kind in self.results
        )
        #: By the parameters that need a gradient.
        self.backwards: dict[tuple[int, ...], Any] = {}

    def label(self, slot: int, row: int) -> str:
        return self.names[slot] + ("" if self.lengths[slot] is None else f"[{row}]")

    def dtypes(self, row: int) -> list[torch.dtype]:
        return [getattr(torch, dtype) for _, dtype, _ in self.by_row[row].results]

    def has_dimensions(self, row: int) -> bool:
        tensors = row_of(self.kinds[: len(self.kernel._tensors)], row)
        return any(isinstance(kind, tuple) and kind[1] for kind in tensors)

    def _check(self, flat: list[Any]) -> None:
        name = self.kernel.__name__
        for index, (slot, kind) in enumerate(zip(self.slots, flat, strict=True)):
            if isinstance(kind, type):
                fault = (
                    f"is a {kind.__name__}, but autograd and torch.compile take only PyTorch's "
                    "tensors and numbers"
                )
            elif isinstance(kind, tuple) and kind[0].is_complex:
                fault = f"has dtype {kind[0]}, but must be real"
            else:
                continue
            raise TypeError(f"{name}: {self.label(slot, index - self.slots.index(slot))} {fault}")
        lists = {n: k for n, k in zip(self.names, self.kinds, strict=True) if isinstance(k, list)}
        # A list of numbers goes with a list of tensors, but does not make one.
        of_tensors = [n for n, k in lists.items() if not any(isinstance(x, (str, bool)) for x in k)]
        self.is_list = bool(of_tensors)
        self.rows = len(lists[of_tensors[0]]) if of_tensors else 1
        for label, entries in lists.items():
            if len(entries) != self.rows:
                other = f"{of_tensors[0]} has {self.rows}" if of_tensors else "there is one tensor"
                raise ValueError(f"{name}: {label} has {len(entries)} entries, but {other}")

    def _record(self, kinds: tuple[Kind, ...], row: int) -> _core.Recording:
        """With the types that the planner would give this row."""
        types = []
        for slot, kind in enumerate(kinds):
            if kind is None:
                types.append(ArgumentType(Form.ABSENT))
            elif isinstance(kind, bool):
                types.append(ArgumentType(Form.CONSTANT, "bool", int(kind)))
            elif isinstance(kind, str):
                types.append(ArgumentType(Form.NUMBER, kind))
            elif slot >= len(self.kernel._tensors):
                types.append(ArgumentType(Form.SCALAR, kind[0]))
            else:
                is_weak = not kind[1] and self.has_dimensions(row)
                types.append(ArgumentType(Form.ZERO_DIM if is_weak else Form.TENSOR, kind[0]))
        labels = [self.label(slot, row) for slot in range(len(kinds))]
        return self.kernel._recording(types, self.accumulator, labels)
