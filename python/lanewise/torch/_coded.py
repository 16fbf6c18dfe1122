"""PyTorch's tensors for 8-bit state. The format itself is the core's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

import lanewise as lw
from lanewise._interop import is_sharded
from lanewise._state_layout import Coding
from lanewise.torch._sharding import local

#: Gives some rows of a local state, whose axes after the first may be still apart.
Rows = Callable[[slice], torch.Tensor]

#: State is converted by pieces of about this many elements, so that it never exists at full size.
_PIECE = 1 << 22


def check_parameter(where: str, param: Any, coding: Coding) -> None:
    """Refuses one whose state cannot be coded."""
    if param.is_complex():
        raise ValueError(f"{where} is complex, but state_bits=8 needs real parameters")
    if not is_sharded(param) or param.dim() < 2:
        return
    cuts = [1] * param.dim()
    for axis, place in enumerate(param.placements):
        cuts[getattr(place, "dim", 0)] *= param.device_mesh.size(axis)
    if math.prod(cuts[1:]) == 1:
        return
    # Whole blocks are those after which one more element needs one more scale.
    each, rest = divmod(param.shape[1], cuts[1])
    width = each * math.prod(param.shape[2:])
    is_whole = coding.scales.shape_for([1, width]) != coding.scales.shape_for([1, width + 1])
    is_strided = any(hasattr(p, "split_factor") and p.dim > 0 for p in param.placements)
    if rest or not is_whole or is_strided or math.prod(cuts[2:]) > 1:
        raise ValueError(
            f"{where} has shape {tuple(param.shape)} and placements {param.placements}, but with "
            "state_bits=8 a shard must hold whole rows, or an equal number of their blocks"
        )


def _filled(param: Any, shape_for: Callable[[Any], list[int]], value: int) -> torch.Tensor:
    """Row-major bytes, sharded as the parameter is."""
    shard = param._local_tensor if is_sharded(param) else param
    own = shard.shape if shard.dim() == param.dim() else (0, *param.shape[1:])  # an empty shard
    made = torch.full(shape_for(own), value, dtype=torch.uint8, device=shard.device)
    if not is_sharded(param):
        return made
    from torch.distributed.tensor import DTensor

    whole = torch.empty(shape_for(param.shape), device="meta")
    mesh, placements = param.device_mesh, param.placements
    spec = DTensor.from_local(
        made.to("meta"), mesh, placements, shape=whole.shape, stride=whole.stride()
    )._spec
    # from_local would move an offloaded shard to its mesh's device.
    return DTensor(made, spec, requires_grad=False)  # type: ignore[call-arg]


def _pieces(codes: torch.Tensor) -> Iterator[slice]:
    if codes.numel() > 0 and not codes.is_meta:
        each = max(_PIECE // codes[0].numel(), 1)
        for first in range(0, len(codes), each):
            yield slice(first, min(first + each, len(codes)))


def encoded(coding: Coding, param: torch.Tensor, rows: Rows | None) -> dict[str, torch.Tensor]:
    """The codes and scales of a state, by their keys. Without `rows` the state is zero."""
    made = {
        coding.codes.name: _filled(param, coding.codes.shape_for, 0),
        coding.scales.name: _filled(param, coding.scales.shape_for, int(coding.scales.first)),
    }
    if rows is not None:
        codes, scales = map(local, made.values())
        for piece in _pieces(codes):
            values = rows(piece).detach().to(codes.device).flatten(1)
            coding.codes.encode(values, codes[piece].flatten(1), scales[piece])
    return made


def constant_rows(value: float, param: torch.Tensor) -> Rows | None:
    shard = local(param)
    return (
        torch.full((), value, device=shard.device).expand_as(shard).__getitem__ if value else None
    )


def decoded(
    coding: Coding, state: dict[str, Any], param: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    codes, scales = local(state[coding.codes.name]), local(state[coding.scales.name])
    made = torch.empty_like(param, dtype=dtype)
    shard = local(made)
    for piece in _pieces(codes):
        some = codes[piece].flatten(1).to(shard.device)
        values = torch.empty_like(some, dtype=dtype)
        coding.codes.decode(values, some, scales[piece].to(shard.device))
        shard[piece] = values.unflatten(1, shard.shape[1:])
    return made


def is_out_of_order(tensor: torch.Tensor) -> bool:
    """Whether its rows, as blocks count them, may not be evenly spaced in memory."""
    return tensor.dim() > 2 and not tensor.is_contiguous()


@lw.kernel
def _write_nothing(params: lw.Value, *, skip: lw.Value) -> None:
    lw.skip_if(skip)
    lw.assign(params, params)


def _refuse_overlaps(name: str, params: list[torch.Tensor | None]) -> None:
    """The step's own check, which copies would pass."""
    present = next(param for param in params if param is not None)
    try:
        _write_nothing(
            [present.new_empty(0) if x is None else x.detach() for x in params], skip=1.0
        )
    except ValueError as error:
        raise ValueError(str(error).replace(_write_nothing.__name__, name, 1)) from None


def put_in_order(name: str, rows: list[list[Any]]) -> Callable[[], None]:
    """Replaces what is out of order among a step's tensors, as channels_last ones are, by copies.

    Each row begins with a parameter and its gradient. The function that it gives copies back.
    """
    written, params = [], [row[0] for row in rows]
    if any(param is not None and is_out_of_order(param) for param in params):
        _refuse_overlaps(name, params)
    for row in rows:
        for place, tensor in enumerate(row):
            if isinstance(tensor, torch.Tensor) and is_out_of_order(tensor):
                row[place] = tensor.detach().contiguous()
                if place != 1:
                    written.append((tensor.detach(), row[place]))

    def copy_back() -> None:
        for tensor, copy in written:
            tensor.copy_(copy)

    return copy_back
