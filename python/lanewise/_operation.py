"""The built-in functions of the core's registry, and how torch.compile calls them."""

from __future__ import annotations

import inspect
import itertools
import weakref
from typing import Any

from lanewise import _core, _interop

#: A compiled graph names an operation by its key here.
by_key: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_serials = itertools.count()


def register(operation: Any) -> str:
    key = f"{operation.__name__}#{next(_serials)}"
    by_key[key] = operation
    return key


def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The `__call__` that torch.compile reads. `_core.shorten_calls` lets other calls skip it."""
    if _interop.is_compiling() and self._key is not None:
        from lanewise._autograd.compiled import call_by_key

        return call_by_key(self._key, args, kwargs)
    return self._call(args, kwargs)


class Function(_core.Function):
    """A built-in element-wise function."""

    __call__ = call

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__name__ = self.__qualname__ = name
        self.__module__ = "lanewise"
        self._summary = f"{name[:-1]} in place. It returns x." if self._in_place else self._doc
        self.__doc__ = f"{name}{self.__signature__}\n\n{self._summary}"
        # Without a key, a call breaks a compiled graph.
        self._key = register(self) if self._is_differentiable else None

    @property
    def __signature__(self) -> inspect.Signature:
        make = inspect.Parameter
        parameters = [
            make(p["name"], make.POSITIONAL_OR_KEYWORD, default=p.get("default", make.empty))
            for p in self._parameters
        ]
        if not self._in_place:
            parameters.append(make("out", make.KEYWORD_ONLY, default=None))
        return inspect.Signature(parameters)

    def __repr__(self) -> str:
        return f"<function lanewise.{self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__


_core.shorten_calls(Function)

FUNCTIONS = {name: Function(name) for name in _core.function_names()}


def norm(tensors: Any, ord: float = 2, per_tensor: bool = False, *, out: Any = None) -> Any:
    """The norm of all elements together (0-d), or of each tensor (1-d), on their device."""
    if _core.needs_pytorch(tensors) or (out is not None and _core.needs_pytorch(out)):
        from lanewise._autograd.norm import norm

        return norm(tensors, ord, per_tensor, out)
    return _core.norm(tensors, ord, per_tensor, out)


norm.__module__ = "lanewise"
