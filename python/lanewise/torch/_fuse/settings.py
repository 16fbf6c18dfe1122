"""What a recording of a module may have depended on, beside its tensors."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from lanewise.torch._fuse import source, stand_ins
from lanewise.torch._fuse.trial import is_opaque

_NEVER_IN_A_FORWARD = "__init__", "extra_repr", "reset_parameters"


class Watch:
    """Tells whether any of some dictionaries, lists, sets or attributes has changed."""

    def __init__(self, tables: list[Any], attributes: list[tuple[Any, str]]) -> None:
        self._tables, self._attributes = tables, attributes
        self._copies = [table.copy() for table in tables]
        self._values = self._read()

    def _read(self) -> list[Any]:
        return [getattr(holder, name, None) for holder, name in self._attributes]

    def is_unchanged(self) -> bool:
        try:
            return self._tables == self._copies and (
                not self._attributes or self._read() == self._values
            )
        except (RuntimeError, ValueError):  # an array has taken another value's place
            return False


def watch(module: nn.Module) -> Watch:
    tables: list[Any] = []
    attributes: list[tuple[Any, str]] = []
    for each in _recorded(module):
        classes = [cls for cls in type(each).__mro__ if cls not in nn.Module.__mro__]
        tables += [vars(each), each._modules, each._buffers, *stand_ins.holders(each)]
        tables += [
            *map(vars, classes),
            *(stand_ins.hook_tables(each) if each is not module else ()),
        ]
        attributes += _named_attributes(each, classes)
    return Watch(tables, attributes)


def _recorded(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not is_opaque(child):
            yield from _recorded(child)


def _named_attributes(module: nn.Module, classes: list[type]) -> list[tuple[Any, str]]:
    """Those settings of its objects and children whose names are in its code.

    They may lie in slots, in a class, or behind a property, where no dictionary shows a change.
    """
    members = (
        x for cls in classes for key, x in vars(cls).items() if key not in _NEVER_IN_A_FORWARD
    )
    functions = (inspect.unwrap(getattr(x, "fget", x)) for x in members)
    names = {
        name for f in functions if isinstance(f, FunctionType) for name in _names_in(f.__code__)
    }
    held = [*stand_ins.own_values(module), *filter(is_opaque, module.children())]
    return [
        (holder, name)
        for holder in held
        for name in names
        if not isinstance(holder, torch.Tensor) and _is_a_setting(holder, name)
    ]


def _names_in(code: CodeType) -> Iterator[str]:
    for each in source.nested(code):
        yield from each.co_names
        yield from (x for x in each.co_consts if isinstance(x, str))  # for getattr


def _is_a_setting(holder: Any, name: str) -> bool:
    try:
        value = getattr(holder, name)
    except Exception:  # a property may raise anything
        return False
    return not (callable(value) or isinstance(value, torch.Tensor))
