"""A fused module that takes one tensor: a norm, an activation or a gated MLP.

What a forward does may depend on dtypes, the device, contiguity, autocast, the training mode and
the module's attributes. So the first call with each combination records it again, on stand-ins.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from lanewise.torch._fuse import activations, guards, mlp, norms, settings, stand_ins
from lanewise.torch._fuse.patch import Patch
from lanewise.torch._fuse.recording import Unrecognized, autocast_dtype, isolated
from lanewise.torch._fuse.trial import Run, Trial, is_opaque, widths

#: A layer that needs more is changing all the time. Its further calls run unfused.
_MOST_TRIALS = 64
_ANY_WIDTH = 16


def _unfused(module: Any, x: torch.Tensor) -> Any:
    return type(module).forward(module, x)


def _match(trial: Trial) -> tuple[str, Run]:
    if trial.recording.calls:
        found = mlp.match(trial)
    else:
        found = activations.match(trial) or norms.match(trial)
    if found is None:
        raise Unrecognized("its operations are no formula that lanewise has")
    return found


class Layer(Patch):
    def __init__(self) -> None:
        self._plans: dict[Any, tuple[settings.Watch, Run]] = {}
        self._trials = 0

    def __copy__(self) -> Layer:
        return Layer()

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1:
            return type(module).forward(module, *args, **kwargs)
        return self.run_for(module, args[0])(module, args[0])

    def run_for(self, module: Any, x: Any) -> Run:
        kinds = guards.kinds_of((x, *module._parameters.values()))
        if kinds is None or x is None:
            return _unfused
        key = kinds, type(module), module.training, autocast_dtype(x.device)
        plan = self._plans.get(key)
        if plan is None or not plan[0].is_unchanged():
            if self._trials == _MOST_TRIALS:
                return _unfused
            self._trials += 1
            plan = self._plans[key] = settings.watch(module), _plan(module, x)
        return plan[1]


def _plan(module: nn.Module, x: torch.Tensor) -> Run:
    if x.ndim == 0 or x.numel() == 0:
        return _unfused
    try:
        guards.require_supported(x, *module.parameters(recurse=False))
        with isolated():
            shape = *[2] * (x.ndim - 1), x.shape[-1]
            small = stand_ins.tensor("x", shape, x.dtype, x.device)
            if not x.is_contiguous() and x.ndim > 1:
                small = small.mT.contiguous().mT
            trial = Trial(module, small, None)
            run = _match(trial)[1]
    except Unrecognized:
        return _unfused
    # Our result has its argument's order. Where the layer's had not, callers take views of it.
    if trial.result.is_contiguous() and not small.is_contiguous():
        return lambda module, x: run(module, x).contiguous()
    return run


def width_to_try(module: nn.Module) -> int | None:
    """The last axis of an argument for the module. None if it can be no such layer."""
    own = list(module.parameters(recurse=False))
    if any(nn.parameter.is_lazy(each) or each.ndim > 1 for each in own):
        return None
    try:
        inspect.signature(type(module).forward).bind(module, None)
    except (TypeError, ValueError):
        return None
    opaque = [child for child in module.children() if is_opaque(child)]
    if opaque:
        linear = [shape for shape in map(widths, opaque) if shape]
        is_mlp = len(linear) in (1, 2, 3) and not own and not isinstance(module, nn.Sequential)
        return _shared_width(linear) if is_mlp else None
    if module._modules and not own:
        return None  # its children are tried
    shape = getattr(module, "normalized_shape", None)
    shape = shape if isinstance(shape, tuple) and shape else [_ANY_WIDTH]
    return max((each.numel() for each in own), default=shape[-1])


def _shared_width(linear: list[tuple[int, int]]) -> int:
    taken = [shape[0] for shape in linear]
    return max(taken, key=taken.count)


def recognize(module: nn.Module, width: int) -> str:
    """The kind of layer that the module is, in training and in evaluation."""
    with isolated(), torch.autocast("cpu", enabled=False):
        for is_training in False, True:
            twin = stand_ins.shallow_copy(module)
            twin.training = is_training
            trial = Trial(twin, stand_ins.tensor("x", (2, 3, width)), torch.float32)
            kind, run = _match(trial)
        trial.confirm(run)
    return kind
