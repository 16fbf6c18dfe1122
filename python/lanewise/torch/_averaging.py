"""A moving average of weights, for torch.optim.swa_utils."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import swa_utils

import lanewise as lw
from lanewise.torch._sharding import local, placements
from lanewise.torch._support import as_real, warn_of_fallback, why_unsupported

Tensors = Sequence[torch.Tensor]


@lw.kernel
def ema_update(averages: lw.Value, params: lw.Value, *, weight: lw.Value) -> None:
    lw.assign(averages, lw.lerp(averages, params, weight))


@torch.no_grad()
def _update(decay: float, averages: Tensors, params: Tensors, count: Any) -> None:
    if len(averages) != len(params):
        raise ValueError(f"ema_update: has {len(averages)} averages, but {len(params)} params")
    for k, (average, param) in enumerate(zip(averages, params, strict=True)):
        if average.shape != param.shape:  # which the kernel would broadcast
            raise ValueError(
                f"ema_update: params[{k}] has shape {tuple(param.shape)}, "
                f"but averages[{k}] has shape {tuple(average.shape)}"
            )
        if average.is_complex() != param.is_complex():  # as it would against pairs of reals
            raise ValueError(
                f"ema_update: params[{k}] has dtype {param.dtype}, "
                f"but averages[{k}] has dtype {average.dtype}"
            )
    pytorchs = swa_utils.get_ema_multi_avg_fn(decay)  # type: ignore[no-untyped-call]
    if averages and not (averages[0].is_floating_point() or averages[0].is_complex()):
        pytorchs(averages, params, count)  # counts, such as a batch norm's
        return
    # On a long list of plain tensors, asking about each would take longer than the launch.
    with contextlib.suppress(TypeError, ValueError):  # if it is a fault, it is raised again
        ema_update(averages, params, weight=1 - decay)
        return
    reason = why_unsupported([*averages, *params])
    if list(map(placements, averages)) != list(map(placements, params)):
        reason = "an average is not sharded as its parameter is"
    if reason is not None:
        warn_of_fallback("ema_update", reason)
        pytorchs(averages, params, count)
        return
    lists = [[as_real(local(tensor)) for tensor in each] for each in (averages, params)]
    ema_update(*lists, weight=1 - decay)


def get_ema_multi_avg_fn(decay: float = 0.999) -> Callable[[Tensors, Tensors, Any], None]:
    """As PyTorch's, for `AveragedModel(multi_avg_fn=...)`, with one launch for each dtype."""
    if not 0 <= decay <= 1:
        raise ValueError(f"get_ema_multi_avg_fn: decay is {decay}, but must be in [0, 1]")
    return functools.partial(_update, decay)
