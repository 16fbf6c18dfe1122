"""RMSNorm and LayerNorm, however they are spelled."""

from __future__ import annotations

import itertools
from typing import Any

import torch

import lanewise as lw
from lanewise.torch._fuse.guards import giving
from lanewise.torch._fuse.recording import term_of
from lanewise.torch._fuse.trial import Run, Trial


def _form(x: Any, weight: Any, bias: Any, *, centers: bool, eps: float, offset: float) -> Any:
    x = x - x.mean(-1, keepdim=True) if centers else x
    y = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * (weight + offset)
    return y if bias is None else y + bias


class RmsNorm:
    def __init__(self, trial: Trial, weight: str | None, eps: float, offset: float) -> None:
        self.weight, self.eps, self.offset = weight, eps, offset
        self.keeps_dtype = trial.result.dtype == trial.x.dtype
        self._norm = giving(trial.result.dtype, lw.rms_norm, trial.x)

    def __call__(self, module: Any, x: torch.Tensor) -> Any:
        return self._norm(x, module._parameters.get(self.weight), self.eps, offset=self.offset)


def _layer_norm(
    trial: Trial, weight: str | None, bias: str | None, eps: float, offset: float
) -> Run:
    norm = giving(trial.result.dtype, lw.layer_norm, trial.x)

    def run(module: Any, x: torch.Tensor) -> Any:
        scale = module._parameters.get(weight)
        scale = scale.float() + offset if offset else scale
        return norm(x, scale, module._parameters.get(bias), eps)

    return run


def match(trial: Trial) -> tuple[str, Run] | None:
    rows = {k: v for k, v in trial.parameters.items() if v.shape == trial.x.shape[-1:]}
    addends = sorted(trial.recording.addends)
    if len(rows) > 2 or len(addends) > 2:
        return None
    names: list[Any] = [*rows, None, None]
    choices = itertools.product(
        dict.fromkeys(itertools.permutations(names, 2)), [*addends, 0], [0, *addends], [False, True]
    )
    for (weight, bias), eps, offset, centers in choices:
        if (bias and not centers) or (offset and not weight) or eps < 0:
            continue
        inputs = map(trial.described, [trial.x, rows.get(weight), rows.get(bias)])
        if trial.term == term_of(_form, *inputs, centers=centers, eps=eps, offset=offset):
            if centers:
                return "layer_norm", _layer_norm(trial, weight, bias, eps, offset)
            return "rms_norm", RmsNorm(trial, weight, eps, offset)
    return None
