"""A residual addition in one kernel with the RMSNorm that follows it."""

from __future__ import annotations

from typing import Any

import torch

import lanewise as lw
from lanewise.torch._fuse import children, guards, patch
from lanewise.torch._fuse.layer import Layer
from lanewise.torch._fuse.norms import RmsNorm


def _sum_is_like_first(a: torch.Tensor, b: Any) -> bool:
    return (
        guards.is_plain(b)
        and (a.dtype is b.dtype or (a.dtype is torch.float32 and b.dtype in guards.FLOATS))
        and a.shape == b.shape
        and a.device == b.device
    )


def add_and_call(a: Any, b: Any, child: Any) -> Any:
    """`child(a + b)`, and that sum."""
    if (
        isinstance(child, torch.nn.Module)
        and type(layer := patch.patch_of(child)) is Layer
        and children.runs_only_forward(child)
        and patch.is_in_place(child)
        and type(norm := layer.run_for(child, a)) is RmsNorm
        and norm.keeps_dtype
        and _sum_is_like_first(a, b)
    ):
        weight = child._parameters.get(norm.weight)  # type: ignore[arg-type]
        return lw.rms_norm(a, weight, norm.eps, offset=norm.offset, residual=b)
    total = a + b
    return child(total), total
