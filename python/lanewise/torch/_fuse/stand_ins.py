"""Tensors and modules to try a layer on, so that its own weights are neither read nor changed."""

from __future__ import annotations

import copy
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lanewise.torch._fuse import patch
from lanewise.torch._fuse.recording import Unrecognized

CPU = torch.device("cpu")
_CONTAINERS = dict, list, set
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def tensor(
    name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device = CPU
) -> torch.Tensor:
    """Scattered values that follow from the name. No generator is drawn from."""
    places = torch.arange(math.prod(shape), dtype=torch.float32, device=device)
    values = 3 * torch.sin(places * 12.9898 + zlib.crc32(name.encode()) % 1000) + 0.5
    return values.view(tuple(shape)).to(dtype).requires_grad_().clone()  # no leaf, as in a model


def hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """All that a call of the module would run beside its forward."""
    names = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    everyones = [getattr(nn.modules.module, f"_global{name}") for name in names]
    return [getattr(module, name) for name in names] + everyones


def shallow_copy(module: nn.Module) -> Any:
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__)
    return twin


def trial_copy(module: nn.Module) -> Any:
    """An unfused copy with containers of its own, in which a forward may leave what it likes."""
    twin = shallow_copy(module)
    patch.remove(twin)
    vars(twin).pop("forward", None)
    vars(twin).pop("_compiled_call_impl", None)
    for name, value in vars(twin).items():
        if isinstance(value, _CONTAINERS):
            vars(twin)[name] = copy.copy(value)
    return twin


def own_values(module: nn.Module) -> list[Any]:
    """Of the attributes that not every module has."""
    return [value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE]


def holders(module: nn.Module) -> list[Any]:
    """The module's own containers, and the attributes of objects such as its configuration."""
    values = (value for value in own_values(module) if not callable(value))
    found = [x if isinstance(x, _CONTAINERS) else getattr(x, "__dict__", 0) for x in values]
    return [each for each in found if isinstance(each, _CONTAINERS)]


def fingerprint(module: nn.Module) -> list[Any]:
    """Changes if a forward sets an attribute, or changes what one holds."""

    def contents(value: Any) -> list[int]:
        held = value.values() if isinstance(value, dict) else value
        return list(map(id, held)) if isinstance(value, _CONTAINERS) else []

    own = [(name, id(value), contents(value)) for name, value in vars(module).items()]
    return [own, *map(contents, holders(module))]


def confirm(theirs: Callable[[], Any], ours: Callable[[], Any], inputs: Sequence[Any]) -> None:
    """Checks with numbers what a recording has shown: the results, and the inputs' gradients."""

    def outcome(function: Callable[[], Any]) -> list[Any]:
        result = function()
        results = list(result) if isinstance(result, (list, tuple)) else [result]
        incoming = [tensor("incoming", each.shape).detach() for each in results]
        return [*results, *torch.autograd.grad(results, inputs, incoming, materialize_grads=True)]

    for expected, found in zip(outcome(theirs), outcome(ours), strict=True):
        if found.shape != expected.shape or not (found - expected).norm() <= 1e-4 * expected.norm():
            raise Unrecognized("its numbers differ from those of the formula that it records")
