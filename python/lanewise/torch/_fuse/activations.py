"""Activations: plain, and gating a second tensor or the other half of one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

import lanewise as lw
from lanewise.torch._fuse.guards import giving
from lanewise.torch._fuse.recording import term_of
from lanewise.torch._fuse.trial import Run, Trial

Function = Callable[..., Any]
_ROOT = math.sqrt(2 / math.pi)


class Activation(NamedTuple):
    #: Its spellings in PyTorch.
    forms: list[Function]
    #: None where PyTorch's keeps only its result for the backward pass, which costs less memory.
    plain: Function | None
    #: Of a gate and what it scales, or of one tensor that has both.
    gated: Function


def _gating(activation: Function) -> Function:
    @lw.kernel
    def gated(gate: Any, up: Any) -> Any:
        return activation(gate) * up

    return lambda *parts: gated(*(parts if len(parts) == 2 else parts[0].chunk(2, -1)))


@lw.kernel
def quick_gelu(x: Any) -> Any:
    return x * lw.sigmoid(1.702 * x)


@lw.kernel
def squared_relu(x: Any) -> Any:
    return lw.relu(x) * lw.relu(x)


_ACTIVATIONS = [
    Activation([F.silu], lw.silu, lw.swiglu),
    Activation(
        [
            functools.partial(F.gelu, approximate="tanh"),
            lambda x: 0.5 * x * (1 + torch.tanh(_ROOT * (x + 0.044715 * x**3))),
            lambda x: 0.5 * x * (1 + torch.tanh(_ROOT * x * (1 + 0.044715 * x * x))),
        ],
        functools.partial(lw.gelu, approximate="tanh"),
        lw.geglu,
    ),
    Activation(
        [F.gelu, lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))],
        lw.gelu,
        functools.partial(lw.geglu, approximate="none"),
    ),
    Activation([lambda x: x * torch.sigmoid(1.702 * x)], quick_gelu, _gating(quick_gelu)),
    Activation([lambda x: F.relu(x) ** 2], squared_relu, _gating(squared_relu)),
    Activation([F.softplus], lw.softplus, _gating(lw.softplus)),
    Activation([F.elu], lw.elu, _gating(lw.elu)),
    Activation([F.mish], lw.mish, _gating(lw.mish)),
    Activation([F.logsigmoid], lw.logsigmoid, _gating(lw.logsigmoid)),
    Activation([F.relu], None, _gating(lw.relu)),
    Activation([torch.sigmoid], None, _gating(lw.sigmoid)),
]


def _spellings() -> Iterator[tuple[Function, Activation]]:
    return ((form, each) for each in _ACTIVATIONS for form in each.forms)


def _gated_form(*parts: Any, form: Function) -> Any:
    gate, up = parts if len(parts) == 2 else parts[0].chunk(2, -1)
    return form(gate) * up


def match_gate(trial: Trial, parts: list[Any], result: Any) -> tuple[Function, Function] | None:
    """Our function and PyTorch's, if `result` is the second part gated by the first."""
    for form, activation in _spellings():
        known = term_of(_gated_form, *map(trial.described, parts), form=form)
        if trial.recording.term(result) == known:
            ours = giving(result.dtype, activation.gated, parts[0])
            return ours, functools.partial(_gated_form, form=form)
    return None


def _of_the_argument(function: Function) -> Run:
    return lambda module, x: function(x)


def match(trial: Trial) -> tuple[str, Run] | None:
    for form, activation in _spellings():
        if activation.plain and trial.term == term_of(form, trial.described(trial.x)):
            ours = giving(trial.result.dtype, activation.plain, trial.x)
            return "activation", _of_the_argument(ours)
    gate = match_gate(trial, [trial.x], trial.result)
    return gate and ("gated activation", _of_the_argument(gate[0]))
