"""DTensors: their local shards, and sums over the ranks that hold the other shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from lanewise._interop import is_sharded

#: The process group along each of some mesh axes, by its ranks.
Axes = dict[frozenset[int], Any]


def placements(tensor: Any) -> tuple[Any, ...] | None:
    return tensor._spec.placements if is_sharded(tensor) else None


def local(tensor: Any) -> torch.Tensor:
    """A DTensor's own memory on this rank. Any other tensor is its own."""
    shard: Any = tensor
    if is_sharded(tensor):
        shard = tensor._local_tensor
        if type(shard) is not torch.Tensor and hasattr(shard, "wait"):  # a collective's result
            shard = shard.wait()
        if shard.numel() == 0:  # PyTorch gives empty shards of one tensor several shapes
            shard = shard.flatten()
    found: torch.Tensor = shard
    return found


def placed_like(grad: Any, param: Any) -> torch.Tensor:
    """Tensor parallelism can leave a gradient as partial sums, or sharded in another way."""
    if is_sharded(param) and placements(grad) not in (None, placements(param)):
        grad = grad.detach().redistribute(placements=param.placements)
    placed: torch.Tensor = grad
    return placed


def whole(tensor: Any) -> torch.Tensor:
    gathered: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def split_like(tensor: torch.Tensor, like: Any) -> torch.Tensor:
    """Undoes `whole`, for a tensor that every rank has. The result does not hold on to it."""
    if not is_sharded(like):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None).clone()


def _split_dims(tensor: Any) -> list[int]:
    if not is_sharded(tensor) or tensor.device_mesh.get_coordinate() is None:
        return []
    return [dim for dim, place in enumerate(tensor.placements) if not place.is_replicate()]


def _axes(tensor: Any) -> Axes:
    groups = [tensor.device_mesh.get_group(dim) for dim in _split_dims(tensor)]
    return {frozenset(dist.get_process_group_ranks(group)): group for group in groups}


def first_index(tensor: Any) -> int:
    """Where a shard starts in its whole tensor if it is one piece of it, and else a place of its
    own. Replicas agree on it."""
    dims = _split_dims(tensor)
    if not dims:
        return 0
    from torch.distributed.tensor import Shard

    mesh, is_rows = tensor.device_mesh, all(tensor.placements[d] == Shard(0) for d in dims)
    first, rows, shard = 0, tensor.shape[0], 0
    for dim in dims:
        place, size = mesh.get_coordinate()[dim], mesh.size(dim)
        each = -(-rows // size)
        first, rows = first + min(place * each, rows), max(min(each, rows - place * each), 0)
        shard = shard * size + place
    index: int = first * math.prod(tensor.shape[1:]) if is_rows else shard * tensor.numel()
    return 2 * index if tensor.is_complex() else index


class Ranks:
    """The ranks among which some tensors are split."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        kinds = [(id(t.device_mesh), t.placements) if is_sharded(t) else None for t in tensors]
        samples = dict(zip(kinds, tensors, strict=True))
        axes_of = {kind: _axes(tensor) for kind, tensor in samples.items()}
        axes = {ranks: group for own in axes_of.values() for ranks, group in own.items()}
        widest = [ranks for ranks in axes if not any(ranks < other for other in axes)]
        self.meshes = [tensor.device_mesh for kind, tensor in samples.items() if kind is not None]
        self.groups = [axes[ranks] for ranks in widest]
        if len(widest) > 1 and any(m.size() == dist.get_world_size() for m in self.meshes):
            self.groups = [dist.group.WORLD]  # one collective, where each axis would take its own
        elif any(len(a & b) > 1 for a in widest for b in widest if a != b):
            raise ValueError("the tensors are sharded over meshes that overlap in part")
        count = math.prod(group.size() for group in self.groups)
        copies = {kind: count // math.prod(map(len, own)) for kind, own in axes_of.items()}
        #: For each tensor, how many of these ranks hold the same elements.
        self.copies = [copies[kind] for kind in kinds]

    @staticmethod
    def of(tensors: Sequence[torch.Tensor]) -> Ranks | None:
        return Ranks(tensors) if any(map(is_sharded, tensors)) else None

    def _sum(self, values: torch.Tensor, group: Any) -> None:
        kind = self.meshes[0].device_type  # offloaded parameters are not on their mesh's device
        moved = values if values.device.type == kind else values.to(kind)
        dist.all_reduce(moved, group=group)
        if moved is not values:
            values.copy_(moved)

    def all_reduce(self, values: torch.Tensor) -> None:
        """Adds up in place."""
        for group in self.groups:
            self._sum(values, group)

    def gather(self, value: torch.Tensor) -> torch.Tensor:
        """Every rank's value."""
        for group in self.groups:
            places = value.new_zeros((group.size(), *value.shape))
            places[group.rank()] = value
            self._sum(places, group)
            value = places
        return value

    def replicated(self, value: torch.Tensor) -> torch.Tensor:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(value, self.meshes[0])


class Shards:
    """What the fused step needs to know of its parameters' shards."""

    def __init__(self, params: Sequence[torch.Tensor], device: torch.device) -> None:
        ranks = Ranks(params)
        self.layout = self.layout_of(params)
        self.all_reduce = ranks.all_reduce
        self.weights = None
        if max(ranks.copies) > 1:
            is_wide = any(p.dtype.to_real() == torch.float64 for p in params)
            dtype = torch.float64 if is_wide else torch.float32
            weights = [copies**-0.5 for copies in ranks.copies]
            self.weights = torch.tensor(weights, dtype=dtype, device=device).unbind()
        self.offsets = torch.tensor([first_index(p) for p in params], device=device).unbind()

    @staticmethod
    def layout_of(params: Sequence[Any]) -> list[Any]:
        return [param._spec if is_sharded(param) else None for param in params]
