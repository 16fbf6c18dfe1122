"""A module that calls a global function for RoPE, or that adds a residual before a norm.

Rebinding that global would change every model of the class. So the module gets a copy of its
forward, as source.py compiles it and with globals of its own, inside copies of its decorators.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import operator
import re
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from lanewise.torch._fuse import children, residual, source
from lanewise.torch._fuse.patch import Patch
from lanewise.torch._fuse.recording import Unrecognized
from lanewise.torch._fuse.rope import Rope

_ROUTES = {source.CALL: children.call, source.ADD_AND_CALL: residual.add_and_call}
_ABSENT = object()


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    return itertools.chain.from_iterable(map(dis.get_instructions, source.nested(code)))


@functools.cache
def globals_read(forward: Any) -> tuple[str, ...]:
    """By the function inside all decorators. Some are built in, or not yet defined."""
    inner = inspect.unwrap(forward)
    if not isinstance(inner, FunctionType):
        return ()
    names = {each.argval for each in _instructions(inner.__code__) if each.opname == "LOAD_GLOBAL"}
    return tuple(sorted(names))


def rope_functions(module: nn.Module) -> dict[str, Any]:
    """The globals that are worth a trial. Their names decide no more than that."""
    forward = type(module).forward
    names = [name for name in globals_read(forward) if re.search("rotary|rope", name)]
    found = {name: inspect.unwrap(forward).__globals__.get(name) for name in names}
    return {name: each for name, each in found.items() if callable(each)}


def children_after_sums(module: nn.Module) -> frozenset[str]:
    inner = inspect.unwrap(type(module).forward)
    is_python = isinstance(inner, FunctionType)
    return source.rewritten(inner.__code__).after_sums if is_python else frozenset()


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False


def _with_globals(function: Any, replaced: dict[str, Any]) -> Any:
    if not isinstance(function, FunctionType):
        raise Unrecognized("a decorator of its caller cannot be copied")
    code, names, cells = function.__code__, function.__globals__, function.__closure__ or ()
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        if any(each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for each in _instructions(code)):
            raise Unrecognized("its forward sets a global variable")
        code = source.rewritten(code).code
        names = names | replaced | _ROUTES
    elif any(_holds(cell, inner) for cell in cells):
        new = CellType(_with_globals(inner, replaced))
        cells = tuple(new if _holds(cell, inner) else cell for cell in cells)
    else:
        raise Unrecognized("a decorator of its caller would not call a copy")
    twin = FunctionType(code, names, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


class Recompiled(Patch):
    def __init__(self, module: nn.Module, ropes: dict[str, Rope]) -> None:
        self._original = type(module).forward
        self._forward = _with_globals(self._original, ropes)
        self._globals = inspect.unwrap(self._original).__globals__
        self._copied = {
            name: self._globals.get(name, _ABSENT) for name in globals_read(self._original)
        }

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The copy would not see what someone has patched since.
        forward = type(module).forward
        now = map(self._globals.get, self._copied, itertools.repeat(_ABSENT))
        if forward is self._original and all(map(operator.is_, now, self._copied.values())):
            forward = self._forward
        return forward(module, *args, **kwargs)
