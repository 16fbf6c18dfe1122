"""The built-in functions of the core's registry, and how torch.compile calls them."""

from __future__ import annotations

import inspect
import operator
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lanewise import _core, _interop

#: The built-in functions and the living kernels, from the oldest.
by_key: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def register(operation: Any) -> str:
    """The key by which Dynamo's graph calls an operation, and on which Dynamo guards.

    A body has not run yet, so a kernel's key is one that no other has in any process. The next
    stage of the compiler replaces it with a digest: see _autograd.keys.
    """
    key: str = operation.__name__
    if isinstance(operation, _core.Kernel):
        key += f"#{os.urandom(8).hex()}"
    by_key[key] = operation
    return key


def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The `__call__` that torch.compile reads. `_core.shorten_calls` lets other calls skip it."""
    if _interop.is_compiling() and self._key is not None:
        from lanewise._autograd.compiled import call_by_key

        return call_by_key(self._key, args, kwargs)
    return self._call(args, kwargs)


def _repr(self: Any) -> str:
    return f"<function lanewise.{self.__name__}>"


def _reduce(self: Any) -> str:
    return str(self.__name__)


class Function(_core.Function):
    """A built-in element-wise function, or a layer."""

    __call__ = call
    __repr__ = _repr
    __reduce__ = _reduce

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
            make(
                p["name"],
                make.POSITIONAL_OR_KEYWORD if place < self._positional else make.KEYWORD_ONLY,
                default=p.get("default", make.empty),
            )
            for place, p in enumerate(self._parameters)
        ]
        if not self._in_place:
            parameters.append(make("out", make.KEYWORD_ONLY, default=None))
        return inspect.Signature(parameters)

    def _choices(self, given: list[Any]) -> dict[str, Any]:
        """The literals from which `_formula` finds the kernel of a call again."""
        choices = {}
        for parameter, x in zip(self._parameters, given, strict=True):
            if parameter["kind"] == "dtype":
                x = x if isinstance(x, str) else _interop.dtype_name(x)
            if parameter["kind"] not in ("tensor", "scalar"):
                choices[parameter["name"]] = "".join(x) if isinstance(x, str) else x  # no subclass
        return choices


class Reduction(_core.Reduction):
    """`sum`, `mean`, `amax` or `amin`."""

    if TYPE_CHECKING:

        def __call__(
            self,
            x: Any,
            per_tensor: bool = False,
            *,
            axis: int | Sequence[int] | None = None,
            dim: int | Sequence[int] | None = None,
            block: int | Sequence[int] | None = None,
            out: Any = None,
        ) -> Any: ...
    else:
        __call__ = call
    __repr__ = _repr
    __reduce__ = _reduce
    __signature__ = inspect.signature(
        lambda x, per_tensor=False, *, axis=None, dim=None, block=None, out=None: None
    )

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__name__ = self.__qualname__ = name
        self.__module__ = "lanewise"
        self.__doc__ = (
            f"{name}{self.__signature__}\n\n{self._doc}: over all elements, over each tensor, "
            "along an axis (which stays, with size 1), or by blocks."
        )
        self._key = register(self)

    def _choices(self, given: list[Any]) -> dict[str, Any]:
        """The literals from which `_formula` finds the kernel of a call again."""
        choices: dict[str, Any] = {"per_tensor": bool(given[1])}
        for name, x in zip(("axis", "dim", "block"), given[2:], strict=True):
            integers = x if isinstance(x, (list, tuple)) else [x]
            choices[name] = None if x is None else list(map(operator.index, integers))
        return choices


_core.shorten_calls(Function)
_core.shorten_calls(Reduction)

FUNCTIONS = {name: Function(name) for name in _core.function_names()}
sum, mean, amax, amin = Reduction("sum"), Reduction("mean"), Reduction("amax"), Reduction("amin")


def norm(tensors: Any, ord: float = 2, per_tensor: bool = False, *, out: Any = None) -> Any:
    """The norm of all elements together (0-d), or of each tensor (1-d), on their device."""
    if _core.needs_pytorch(tensors) or (out is not None and _core.needs_pytorch(out)):
        from lanewise._autograd.norm import norm

        return norm(tensors, ord, per_tensor, out)
    return _core.norm(tensors, ord, per_tensor, out)


norm.__module__ = "lanewise"
