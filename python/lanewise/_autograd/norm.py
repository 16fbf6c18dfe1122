"""The gradient of `norm`."""

from __future__ import annotations

import math
from typing import Any

import torch

import lanewise as lw
from lanewise import _core, _interop
from lanewise._autograd.arguments import labelled
from lanewise._autograd.calls import refuse_other_modes


@lw.kernel
def _ties(x: lw.Value, *, norm: lw.Value, per_tensor: bool) -> Any:
    return lw.sum(abs(x) == norm, per_tensor)


@lw.kernel
def _of_largest(x: lw.Value, *, norm: lw.Value, grad: lw.Value, ties: lw.Value) -> Any:
    return lw.where(abs(x) == norm, lw.sign(x) * grad / ties, 0)


@lw.kernel
def _of_squares(x: lw.Value, *, norm: lw.Value, grad: lw.Value) -> Any:
    return x / lw.where(norm == 0, 1, norm) * grad


@lw.kernel
def _of_powers(x: lw.Value, *, norm: lw.Value, grad: lw.Value, order: lw.Value) -> Any:
    share = lw.where(x == 0, 1, abs(x) / lw.where(norm == 0, 1, norm))
    return lw.sign(x) * lw.where(order == 1, 1, lw.exp((order - 1) * lw.log(share))) * grad


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, order: float, per_tensor: bool, *tensors: torch.Tensor) -> Any:
        result = _core.norm(tensors, order, per_tensor)
        ctx.order, ctx.per_tensor = order, per_tensor
        ctx.save_for_backward(result, *tensors)
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[Any, ...]:
        def spread(value: torch.Tensor) -> Any:
            return value.unbind() if ctx.per_tensor else value

        result, *tensors = ctx.saved_tensors
        scalars = {"norm": spread(result), "grad": spread(incoming[0].resolve_neg())}
        if ctx.order == math.inf:
            ties = _ties(tensors, norm=scalars["norm"], per_tensor=ctx.per_tensor)
            return None, None, *_of_largest(tensors, ties=spread(ties), **scalars)
        if ctx.order == 2:
            return None, None, *_of_squares(tensors, **scalars)
        return None, None, *_of_powers(tensors, order=ctx.order, **scalars)


def norm(tensors: Any, order: float, per_tensor: bool, out: Any) -> Any:
    listed = list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]
    refuse_other_modes("norm", listed)
    for label, x in labelled(["tensors", "out"], [tensors, out]):
        if _interop.is_sharded(x):
            raise TypeError(f"norm: {label} is a DTensor; use lanewise.torch.get_total_norm")
    if out is not None:
        raise ValueError("norm: a tensor requires grad, but out= is not differentiable")
    for place, x in enumerate(listed):
        if not isinstance(x, torch.Tensor):
            why = _core.why_no_tensor(x) or (
                f"is a {type(x).__name__}, but autograd takes only PyTorch's tensors"
            )
            raise TypeError(f"norm: tensors[{place}] {why}")
    return Norm.apply(order, bool(per_tensor), *listed)
