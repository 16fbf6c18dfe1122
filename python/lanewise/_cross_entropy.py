"""cross_entropy, which is two of the core's functions: see src/ops/cross_entropy.cpp."""

from __future__ import annotations

from typing import Any

from lanewise import _core
from lanewise._operation import Function

summarize = Function("cross_entropy")
join = Function("cross_entropy_of_runs")


def _with_last_axis(x: Any) -> Any:
    if isinstance(x, (list, tuple)):
        return [_with_last_axis(each) for each in x]
    if isinstance(x, _core.Tensor):
        return x.as_strided([*x.shape, 1], [*x.strides, 1])
    return x[..., None] if hasattr(x, "shape") else x


def _without_last_axis(x: Any) -> Any:
    if isinstance(x, list):
        return [_without_last_axis(each) for each in x]
    if isinstance(x, _core.Tensor):
        return x.as_strided(x.shape[:-1], x.strides[:-1])
    return x if isinstance(x, _core.Value) else x.squeeze(-1)


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    ignore_index: Any = -100,
    reduction: str = "mean",
    label_smoothing: Any = 0,
    softcap: Any = None,
    out: Any = None,
) -> Any:
    """The loss of logits over their last axis, against a class index for each row.

    It is float32 for narrower logits, and NaN for a target out of range. With `softcap` the logits
    are first softcap * tanh(logits / softcap).
    """
    if isinstance(logits, (list, tuple)) and not logits:
        raise ValueError("cross_entropy: logits is an empty list")
    target = _with_last_axis(target)
    shared = {
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "reduction": reduction,
    }
    runs = summarize(logits, target, softcap=softcap, **shared)
    if reduction != "none":
        return join(target, *runs, out=out, **shared)
    losses = join(target, *runs, out=_with_last_axis(out), **shared)
    return _without_last_axis(losses) if out is None else out


cross_entropy.__module__ = "lanewise"
