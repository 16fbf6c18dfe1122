"""Kernels written in Python."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, SupportsIndex, overload

from lanewise import _core, _interop, _operation

_RESERVED = ("out", "skip_if", "backend")


def _parameters(name: str, body: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(body).parameters.values())
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{name}: a kernel names each parameter, so it cannot take {parameter}")
        if parameter.name in _RESERVED:
            raise TypeError(f"{name}: {parameter.name} is a call's own keyword; rename it")
    if all(parameter.kind == parameter.KEYWORD_ONLY for parameter in parameters):
        raise TypeError(f"{name}: a kernel needs a tensor, which is a positional parameter")
    return parameters


def join_sources(launches: list[str]) -> str:
    if len(launches) == 1:
        return launches[0]
    return "\n".join(
        f"// Launch {number} of {len(launches)}\n{source}"
        for number, source in enumerate(launches, 1)
    )


class Kernel(_core.Kernel):
    """What `kernel` makes of a function."""

    def __init__(self, body: Callable[..., Any], *, by_size: bool = False) -> None:
        if not callable(body):
            raise TypeError(f"kernel: takes a function, but got a {type(body).__name__}")
        name = getattr(body, "__name__", "kernel")
        parameters = _parameters(name, body)
        tensors = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
        scalars = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        super().__init__(name, tensors, scalars, defaults, bool(by_size))
        self.__name__ = self.__qualname__ = name
        functools.update_wrapper(self, body)
        self._body, self._tensors, self._scalars = body, tensors, scalars
        self._defaults, self._is_by_size = defaults, by_size
        self._twin: Kernel | None = None
        self._get_body = _getter(body, self)
        self._key = _operation.register(self)

    __call__ = _operation.call

    def emit(self, *tensors: Any, backend: str, **scalars: Any) -> str:
        """The source that a back end would compile for this call, which is checked but not run."""
        return join_sources(_core.sources_of(lambda: self(*tensors, **scalars), backend))

    def _by_size(self) -> Kernel:
        if not self._is_by_size and self._twin is None:
            self._twin = Kernel(self._body, by_size=True)
        return self._twin or self

    def _call_by_size(self, /, *args: Any, **kwargs: Any) -> Any:
        if _interop.is_compiling():  # Dynamo cannot follow the making of a kernel
            from lanewise._autograd.compiled import call_by_key

            return call_by_key(self._key, args, kwargs, by_size=True)
        return self._by_size()(*args, **kwargs)

    def _run_body(self, values: list[Any]) -> Any:
        count = len(self._tensors)
        return self._body(*values[:count], **dict(zip(self._scalars, values[count:], strict=True)))

    def __repr__(self) -> str:
        return f"<lanewise.Kernel {self.__name__}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickles and copies by name, as a function does; cloudpickle may send the body instead."""
        is_importable = self.__module__ != "__main__" and "<" not in self.__qualname__
        if is_importable or int(protocol) < 4:  # older ones cannot name an attribute
            return self.__qualname__
        return _unpickle, (self._get_body, self._is_by_size)


def _getter(body: Callable[..., Any], kernel: Kernel) -> Callable[[], Any]:
    """A function that stands for a kernel in a pickle.

    Each pickler has its own rule for functions: pickle saves this one as the name of the kernel's
    attribute, and cloudpickle by value, with the body. The body's own name leads to the kernel.
    """

    def get_body() -> Any:
        return body

    get_body.__module__ = kernel.__module__
    get_body.__qualname__ = f"{kernel.__qualname__}._get_body"
    return get_body


def _unpickle(get_body: Callable[[], Any], by_size: bool = False) -> Kernel:
    kernels = (x for x in list(_operation.by_key.values()) if isinstance(x, Kernel))
    known = next((x for x in kernels if x._get_body is get_body), None)
    return known or Kernel(get_body(), by_size=by_size)


_core.shorten_calls(Kernel)


@overload
def kernel(body: Callable[..., Any], *, by_size: bool = False) -> Kernel: ...
@overload
def kernel(*, by_size: bool = False) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(body: Any = ..., *, by_size: bool = False) -> Any:
    """Makes a kernel of a function of one element.

    Positional parameters are tensors, or lists of them; keyword-only ones are scalars. The body
    runs once for each combination of dtypes, and returns a value, a tuple of values or nothing.
    A call also takes `out=`, which is a tuple for several results, and `skip_if=`.

    With `by_size`, tensors do not broadcast but must have as many elements. Dense ones of
    different shapes are matched in memory order, as apex's multi_tensor_apply does.
    """
    make = functools.partial(Kernel, by_size=by_size)
    return make if body is ... else make(body)
