"""Checkpoints of bitsandbytes' optimizers, read without it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lanewise.torch._sharding import placements

_WRAPPER = "__bnb_optimizer_quant_state__"
_BLOCK = 256

#: Its optimizers with one state keep two other hyperparameters as `betas`, by that state's name.
_BETAS = {"momentum_buffer": ("momentum", "dampening"), "square_avg": ("alpha", "momentum")}


class Quantized(NamedTuple):
    """One state. A value is `table[code] * absmax`, in blocks of the flattened tensor."""

    codes: torch.Tensor
    table: torch.Tensor
    absmax: torch.Tensor

    def rows(self, piece: slice) -> torch.Tensor:
        codes = self.codes[piece]
        first = piece.start * math.prod(codes.shape[1:])
        blocks = self.absmax[first // _BLOCK : (first + codes.numel()) // _BLOCK + 1]
        scales = blocks.repeat_interleave(_BLOCK)[first % _BLOCK :][: codes.numel()]
        return self.table[codes.int()] * scales.view(codes.shape)

    def whole(self) -> torch.Tensor:
        flat = self._replace(codes=self.codes.flatten())
        return flat.rows(slice(0, None)).view(self.codes.shape)


def is_theirs(state: Any) -> bool:
    return isinstance(state, Mapping) and (_WRAPPER in state or "state1" in state)


def _pop_tensor(
    where: str, state: dict[str, Any], key: str, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    if key not in state:
        raise ValueError(f"{where} lacks {key!r}")
    value = state.pop(key)
    is_tensor = isinstance(value, torch.Tensor) and not value.is_meta and not placements(value)
    if not is_tensor or (value.shape, value.dtype) != (shape, dtype):
        found = f"{value.dtype} of shape {tuple(value.shape)}" if is_tensor else "no plain tensor"
        raise ValueError(f"{where}[{key!r}] is {found}, but must be {dtype} of shape {shape}")
    tensor: torch.Tensor = value
    return tensor


def translated_state(
    where: str, saved: Mapping[str, Any], names: Sequence[str], param: torch.Tensor
) -> dict[str, Any]:
    """With `names` for state1 and state2. One that is coded becomes a Quantized."""
    state = dict(saved)
    state |= state.pop(_WRAPPER, {})
    state.pop("unorm_vec", None)  # scratch of one step
    for number, name in enumerate(names[:2], 1):
        if (key := f"state{number}") not in state:
            continue
        if getattr(state[key], "dtype", None) != torch.uint8:
            state[name] = state.pop(key)
            continue
        if placements(param):
            raise ValueError(f"{where} is of bitsandbytes, whose blocks cannot be sharded")
        blocks = -(-param.numel() // _BLOCK)
        codes = _pop_tensor(where, state, key, tuple(param.shape), torch.uint8)
        table = _pop_tensor(where, state, f"qmap{number}", (256,), torch.float32)
        absmax = _pop_tensor(where, state, f"absmax{number}", (blocks,), torch.float32)
        state[name] = Quantized(codes, table.to(codes.device), absmax.to(codes.device))
    return state


def translated_group(
    saved: Mapping[str, Any], own: Mapping[str, Any], first_state: str
) -> dict[str, Any]:
    """What it has no word for stays as in the optimizer's `own` group."""
    group = {**own, **saved}
    if first_state in _BETAS and "betas" in saved:
        group |= zip(_BETAS[first_state], group.pop("betas"), strict=True)
    return group
