"""Where a call turns to PyTorch's autograd or compiler. PyTorch is imported only then."""

from __future__ import annotations

import ast
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from lanewise import _core, _interop

UNARY = "ceil erf exp expm1 floor isfinite isnan log round rsqrt sign sqrt".split()  # noqa: SIM905
PLAIN_ACTIVATIONS = "abs hardsigmoid hardswish relu relu6 sigmoid silu tanh".split()  # noqa: SIM905
_ACTIVATIONS = [
    *PLAIN_ACTIVATIONS,
    "clamp",
    "gelu",
    "hardshrink",
    "hardtanh",
    "leaky_relu",
    "threshold",
]
_OTHERS = ["cast", "fma", "lerp", "max", "min", "where"]

#: A compiled graph names an operation by its key here.
by_key: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_serials = itertools.count()


def register(operation: Any) -> str:
    key = f"{operation.__name__}#{next(_serials)}"
    by_key[key] = operation
    return key


def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The `__call__` of functions and kernels. `_core.shorten_calls` skips it where it can."""
    if _interop.is_compiling():
        from lanewise._autograd.compiled import call_by_key

        return call_by_key(self._key, args, kwargs)
    if _core.needs_pytorch(args, kwargs):
        import lanewise._autograd.calls as calls

        return calls.call(self, args, kwargs)
    return self._native(*args, **kwargs)


class Function(_core.VectorCallable):
    """A built-in element-wise function."""

    __call__ = call

    def __init__(self, name: str) -> None:
        self._native = getattr(_core, name)
        self.__name__ = self.__qualname__ = name
        self.__module__ = "lanewise"
        self.__doc__ = self._native.__doc__
        self._key = register(self)

    @property
    def __signature__(self) -> inspect.Signature:
        """From the first line of the native function's help."""
        header = self._native.__doc__.partition("\n")[0]
        found: Any = ast.parse(f"def {header}: ...").body[0]
        args, make = found.args, inspect.Parameter
        defaults = [make.empty] * (len(args.args) - len(args.defaults))
        defaults += map(ast.literal_eval, args.defaults + args.kw_defaults)
        kinds = [make.POSITIONAL_OR_KEYWORD] * len(args.args) + [make.KEYWORD_ONLY] * len(
            args.kwonlyargs
        )
        rows = zip(args.args + args.kwonlyargs, kinds, defaults, strict=True)
        return inspect.Signature([make(x.arg, kind, default=value) for x, kind, value in rows])

    def __repr__(self) -> str:
        return f"<function lanewise.{self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__


class _Norm(Function):
    def __call__(
        self, tensors: Any, ord: float = 2, per_tensor: bool = False, *, out: Any = None
    ) -> Any:
        if _core.needs_pytorch((tensors, out), {}):
            from lanewise._autograd.norm import norm

            return norm(tensors, ord, per_tensor, out)
        return self._native(tensors, ord, per_tensor, out=out)


_core.shorten_calls(Function)
_core.shorten_calls(_Norm)


def functions() -> dict[str, Callable[..., Any]]:
    """The package's differentiable functions, which take the place of the native ones."""
    names = *UNARY, *_ACTIVATIONS, *(f"{name}_" for name in _ACTIVATIONS), *_OTHERS
    return {"norm": _Norm("norm"), **{name: Function(name) for name in names}}
