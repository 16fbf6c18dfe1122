"""A gated MLP. Its projections are called as they were, so their adapters and hooks work."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from lanewise.torch._fuse.activations import Function, match_gate
from lanewise.torch._fuse.children import call
from lanewise.torch._fuse.trial import Run, Trial


def _run(
    before: list[str], order: int, gate: tuple[Function, Function], dtype: Any, after: list[str]
) -> Run:
    ours, theirs = gate

    def run(module: Any, x: torch.Tensor) -> Any:
        children = module._modules
        parts = [call(children[name], x) for name in before][::order]
        first, last = parts[0], parts[-1]
        is_usual = type(first) is type(last) is torch.Tensor and first.dtype is last.dtype is dtype
        try:
            y = ours(*parts) if is_usual else None
        except (TypeError, ValueError):  # a hook has given what no kernel takes
            y = None
        y = theirs(*parts) if y is None else y
        del parts, first, last  # without gradients, nothing else holds them
        for name in after:
            y = call(children[name], y)
        return y

    return run


def match(trial: Trial) -> tuple[str, Run] | None:
    """One or two children take the argument, and any others take the gated result in turn."""
    calls = trial.recording.calls
    before = list(itertools.takewhile(lambda call: call.argument is trial.x, calls))
    after = calls[len(before) :]
    gated, *passed = [*(call.argument for call in after), trial.result]
    is_chain = all(call.result is x for call, x in zip(after, passed, strict=True))
    if len(before) not in (1, 2) or not is_chain:
        return None
    for order in 1, -1:
        parts = [call.result for call in before][::order]
        if gate := match_gate(trial, parts, gated):
            first, then = ([call.child for call in each] for each in (before, after))
            return "gated activation", _run(first, order, gate, parts[0].dtype, then)
    return None
