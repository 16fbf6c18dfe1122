"""Constructors that pass their arguments on, yet name them for help() and for other tools."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    """Without *args and **kwargs."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def declare(cls: type[Any], parameters: Iterable[Parameter]) -> None:
    """Gives the constructor this signature. Of two parameters of one name, the first counts."""
    named: dict[str, Parameter] = {}
    for parameter in parameters:
        named.setdefault(parameter.name, parameter)
    construct = cls.__init__

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)

    vars(__init__)["__signature__"] = inspect.Signature(list(named.values()))
    __init__.__qualname__ = f"{cls.__qualname__}.__init__"
    __init__.__annotations__ = {
        name: p.annotation for name, p in named.items() if p.annotation is not p.empty
    }
    cls.__init__ = __init__
