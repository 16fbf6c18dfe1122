"""Gives one module a forward of its own, and takes it away. Its class and its keys stay."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

_PATCH = "_lanewise_patch"
_REPLICATE = "_replicate_for_data_parallel"


class Patch:
    """What a fused module runs. It holds no module, so it serves a copy of the model too."""

    #: Whether torch.compile reads this patch. Otherwise it reads, and fuses, the original code.
    is_compiled = False

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> Patch:
        return copy.copy(self)

    def __copy__(self) -> Patch:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model loads unfused, and without lanewise."""
        return type(None), ()


@functools.cache
def _forward_of(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)  # Trainer and `generate` read the signature
    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        patch = module.__dict__.get(_PATCH)
        if patch is None or (is_dynamo_compiling() and not patch.is_compiled):
            return type(module).forward(module, *args, **kwargs)
        return patch(module, args, kwargs)

    # A bound method is pickled by its name, and so comes back as the class's own.
    forward.__name__ = "forward"
    forward.lanewise_forward = forward  # type: ignore[attr-defined]
    return forward


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """A replica would otherwise keep a forward that is bound to the first device's module."""
    replica = type(module)._replicate_for_data_parallel(module)
    remove(replica)
    return replica  # type: ignore[no-any-return]


def _own_function(module: nn.Module) -> Any:
    """That of the module's forward, if it is a method of the module."""
    forward = module.forward
    return (
        forward.__func__ if isinstance(forward, MethodType) and forward.__self__ is module else None
    )


def _is_ours(function: Any) -> bool:
    # A wrapper around ours copies the attribute, which then names another function.
    return function is not None and getattr(function, "lanewise_forward", None) is function


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether someone else has given the module a forward."""
    function = _own_function(module)
    return function is not type(module).forward and not _is_ours(function)


def is_in_place(module: nn.Module) -> bool:
    """Whether nobody has replaced or wrapped a fused module's forward."""
    return _is_ours(_own_function(module))


def patch_of(module: nn.Module) -> Patch | None:
    return module.__dict__.get(_PATCH)


def apply(module: nn.Module, patch: Patch) -> None:
    vars(module).update(
        {
            _PATCH: patch,
            _REPLICATE: MethodType(_replicate_for_data_parallel, module),
            "forward": MethodType(_forward_of(type(module).forward), module),
        }
    )


def remove(module: nn.Module) -> None:
    """A forward that someone has wrapped since stays in their wrapper, and calls the original."""
    if _PATCH in vars(module):
        del vars(module)[_PATCH], vars(module)[_REPLICATE]
    if _is_ours(getattr(vars(module).get("forward"), "__func__", None)):
        del vars(module)["forward"]
