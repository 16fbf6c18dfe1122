"""Whether a call on DTensors can run on their local shards, and how its results are then placed.

The engine says what ties a kernel's elements together. This compares that with where shards end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from lanewise import _core
from lanewise._autograd.arguments import entry, labelled
from lanewise._autograd.outline import item_shape, outline_of

#: For each axis of the mesh, the dimension that it shards, counted from the end as -1; or None.
Cuts = tuple[int | None, ...]


def _cuts_of(x: Any) -> Cuts:
    return tuple(
        place.dim % x.ndim - x.ndim if place.is_shard() else None for place in x.placements
    )


def _placements(cuts: Cuts, rank: int) -> tuple[Any, ...]:
    return tuple(Replicate() if dim is None else Shard(rank + dim) for dim in cuts)


def _pieces(size: int, count: int) -> list[int]:
    """The sizes of the shards, as torch.chunk makes them."""
    full = (size + count - 1) // count
    return [max(0, min(full, size - k * full)) for k in range(count)]


def local_shape(x: Any) -> list[int]:
    shape = list(x.shape)
    mesh = x.device_mesh
    for dim, count, own in zip(_cuts_of(x), mesh.shape, mesh.get_coordinate(), strict=True):
        if dim is not None:
            shape[dim] = _pieces(shape[dim], count)[own]
    return shape


class ShardedCall:
    """A checked call. Only whole shapes are looked at, so all ranks refuse together."""

    def __init__(
        self, formula: _core.Formula, arguments: list[Any], out: Sequence[Any], skip_if: Any
    ) -> None:
        self._formula = formula
        outs = ["out"] if len(out) == 1 else [f"out[{k}]" for k in range(len(out))]
        self._names = [*formula.parameters, "skip_if", *outs]
        self._slots = [*arguments, skip_if, *out]
        self.mesh = self._common_mesh()
        self.outline = outline_of(formula, arguments, out, skip_if)
        self._cuts = [self._check_item(arguments, item) for item in range(self.outline.items)]

    def is_written(self, slot: int) -> bool:
        count = len(self._formula.parameters)
        return self.outline.writes(slot) if slot < count else slot > count

    def result_placements(self, item: int, recipe: dict[str, Any]) -> tuple[Any, ...]:
        if "sides" not in recipe:  # a total, so nothing is sharded
            return tuple(Replicate() for _ in self.mesh.shape)
        return _placements(self._cuts[item], len(recipe["sides"]))

    def gradient_placements(self, slot: int, item: int | None) -> tuple[Any, ...]:
        """What is whole beside shards gets from each rank only that rank's part of the sum."""
        x = entry(self._slots[slot], item or 0)
        users = self._cuts if item is None else [self._cuts[item]]
        placements = []
        for axis, place in enumerate(x.placements):
            is_cut = {cuts[axis] is not None for cuts in users}
            if len(is_cut) > 1:
                self._refuse(
                    f"{self._names[slot]} requires grad, but is shared by places of the lists that "
                    "are sharded and others that are replicated; make a call for each kind"
                )
            placements.append(Partial() if place.is_replicate() and True in is_cut else place)
        return tuple(placements)

    def _refuse(self, why: str) -> NoReturn:
        raise ValueError(f"{self._formula.name}: {why}")

    def _common_mesh(self) -> Any:
        found = [
            each for each in labelled(self._names, self._slots) if isinstance(each[1], DTensor)
        ]
        first, mesh = found[0][0], found[0][1].device_mesh
        for label, x in found:
            if x.device_mesh != mesh:
                self._refuse(f"{label} is on {x.device_mesh}, but {first} is on {mesh}")
            if any(type(place) not in (Shard, Replicate) for place in x.placements):
                self._refuse(
                    f"{label} has placements {x.placements}, but each must be Shard or Replicate; "
                    "redistribute it first"
                )
        if mesh.get_coordinate() is None:
            self._refuse(f"{first} is a DTensor on {mesh}, of which this rank is no part")
        return mesh

    def _tensors(self, item: int) -> Iterator[tuple[int, str, Any]]:
        for slot, (name, given) in enumerate(zip(self._names, self._slots, strict=True)):
            if isinstance(x := entry(given, item), torch.Tensor):
                yield slot, name if x is given else f"{name}[{item}]", x

    def _check_item(self, arguments: list[Any], item: int) -> Cuts:
        if (reshaped := self.outline.reshaped_slot(item)) >= 0:
            label = next(label for slot, label, _ in self._tensors(item) if slot == reshaped)
            self._refuse(
                f"{label} has another shape than the first tensor, but DTensors need one shape; "
                "call on to_local()"
            )
        shape = item_shape(self.outline, arguments, item)
        inputs = self.outline.inputs(item)
        cuts: list[int | None] = [None] * self.mesh.ndim
        sharded = ""
        for slot, label, x in self._tensors(item):
            if slot not in inputs or not isinstance(x, DTensor):
                continue
            for axis, dim in enumerate(_cuts_of(x)):
                if cuts[axis] is None and dim is not None:
                    cuts[axis], sharded = dim, label
                    self._check_ties(item, label, x, axis, shape)
        for slot, label, x in self._tensors(item):
            self._check_tensor(slot, label, x, shape, tuple(cuts), sharded)
        return tuple(cuts)

    def _check_ties(self, item: int, label: str, x: Any, axis: int, shape: Any) -> None:
        """Refuses a kernel whose value on a shard is not a shard of its value on the whole."""
        if self.mesh.shape[axis] == 1:
            return
        dim = x.placements[axis].dim % x.ndim - x.ndim
        ties = self.outline.ties(self._formula, item)
        side = ties["sides"][dim]
        why = None
        if ties["total"]:
            why = "the kernel reduces over whole tensors"
        elif side == 0:
            why = "the kernel reduces along that dimension, or splits it"
        elif ties["place"] or len(shape) + dim in ties["indexed"]:
            why = "the kernel's indices or random numbers would start again in each shard"
        elif side > 1 and self._cuts_a_block(x, axis, shape[dim], side):
            why = f"its shards cut the kernel's blocks, which are {side} long there"
        if why is not None:
            self._refuse(
                f"{label} is a DTensor of shape {tuple(x.shape)} that is sharded along dimension "
                f"{x.ndim + dim}, but {why}; redistribute it, or call on to_local()"
            )

    def _cuts_a_block(self, x: Any, axis: int, size: int, side: int) -> bool:
        cuts = _cuts_of(x)
        pieces = [size]
        for dim, count in zip(cuts[: axis + 1], self.mesh.shape, strict=False):
            if dim == cuts[axis]:
                pieces = [piece for each in pieces for piece in _pieces(each, count)]
        return any(piece % side != 0 for piece in [piece for piece in pieces if piece > 0][:-1])

    def _check_tensor(
        self, slot: int, label: str, x: Any, shape: Any, cuts: Cuts, sharded: str
    ) -> None:
        is_written = self.is_written(slot)
        if not isinstance(x, DTensor):
            has_gradient = x.requires_grad and torch.is_grad_enabled()
            if x.numel() != 1 or has_gradient or is_written:
                self._refuse(
                    f"{label} is a plain tensor beside a DTensor, which it can be only if it has "
                    "one element, needs no gradient and is not written; make it a DTensor"
                )
            return

        def is_whole(dim: int, own: int | None) -> bool:
            """Whether every rank needs all of x along a dimension that is sharded."""
            if self._formula.tensors <= slot <= len(self._formula.parameters) or -dim > x.ndim:
                return True
            may_repeat = not is_written and x.shape[dim] == 1
            return bool(may_repeat and (own is None or shape[dim] != 1))

        needed = tuple(
            None if dim is None or ((count > 1 or own is None) and is_whole(dim, own)) else dim
            for dim, own, count in zip(cuts, _cuts_of(x), self.mesh.shape, strict=True)
        )
        if _cuts_of(x) != needed:
            beside = f" beside {sharded}" if sharded and sharded != label else ""
            self._refuse(
                f"{label} has placements {x.placements}, but{beside} needs "
                f"{_placements(needed, x.ndim)}; redistribute it first"
            )
        if is_written and needed != cuts:
            self._refuse(
                f"{label} is written, but each rank would give it a value of its own, since "
                f"{sharded} is sharded; call on to_local()"
            )
