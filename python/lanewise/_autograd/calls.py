"""Binds a public call's arguments to a kernel's parameters."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from lanewise import _core, _interop, _operation
from lanewise._autograd.function import apply, refuse_other_modes, requires_grad, snapshot
from lanewise._autograd.outline import Derived, flatten, nest

Named = dict[str, Any]


class _Signature(NamedTuple):
    """A built-in's parameters. Each value of its `choices` is a kernel of its own."""

    names: tuple[str, ...] = ("x",)
    defaults: Named = {}  # noqa: RUF012
    scalars: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()


def _with_scalars(**defaults: Any) -> _Signature:
    return _Signature(("x", *defaults), defaults, tuple(defaults))


_SIGNATURES = {
    **dict.fromkeys(_operation.UNARY + _operation.PLAIN_ACTIVATIONS, _Signature()),
    **dict.fromkeys(("min", "max"), _Signature(("a", "b"))),
    "fma": _Signature(("a", "b", "c")),
    "lerp": _Signature(("start", "end", "weight")),
    "where": _Signature(("condition", "a", "b")),
    "clamp": _Signature(("x", "min", "max"), {"min": None, "max": None}),
    "hardtanh": _with_scalars(min_val=-1, max_val=1),
    "hardshrink": _with_scalars(lambd=0.5),
    "leaky_relu": _with_scalars(negative_slope=0.01),
    "threshold": _Signature(("x", "threshold", "value"), {}, ("threshold", "value")),
    "gelu": _Signature(("x", "approximate"), {"approximate": "none"}, (), ("approximate",)),
    "cast": _Signature(
        ("x", "dtype", "rounding", "saturate", "seed"),
        {"rounding": None, "saturate": False, "seed": 0},
        ("seed",),
        ("dtype", "rounding", "saturate"),
    ),
}


@functools.cache
def _kernel_of(name: str, *choices: Any) -> Derived:
    function = name.rstrip("_")
    signature = _SIGNATURES[function]
    tensors = [n for n in signature.names if n not in signature.scalars + signature.choices]

    def body(values: list[Any]) -> Any:
        names = *tensors, *signature.scalars, *signature.choices
        return getattr(_core, function)(**dict(zip(names, (*values, *choices), strict=True)))

    return Derived(name, tensors, list(signature.scalars), body)


def _bind(
    name: str, positional: Any, names: Any, defaults: Named, args: Any, kwargs: Named
) -> Named:
    if len(args) > len(positional):
        raise TypeError(
            f"{name}: takes {len(positional)} positional arguments, but got {len(args)}"
        )
    given = dict(zip(positional, args, strict=False))
    for key in kwargs:
        if key in given:
            raise TypeError(f"{name}: {key} is given twice")
        if key not in names:
            raise TypeError(f"{name}: has no parameter named {key}")
    given = defaults | given | kwargs
    if len(given) < len(names):
        raise TypeError(f"{name}: {next(key for key in names if key not in given)} is missing")
    return given


def _listed(argument: Any) -> Any:
    return list(argument) if isinstance(argument, tuple) else argument


def _on_one_device(arguments: list[Any]) -> list[Any]:
    """As in PyTorch, a 0-d CPU tensor may stand beside tensors on another device."""
    leaves, lengths = flatten(arguments)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    device = next((x.device for x in tensors if not x.is_cpu), None)
    if device is None:
        return arguments
    for place, x in enumerate(leaves):
        if isinstance(x, torch.Tensor) and x.is_cpu and x.ndim == 0:
            leaves[place] = x.to(device) if requires_grad(x) or _interop.is_fake(x) else x.item()
    return nest(leaves, lengths)


def call(operation: Any, args: tuple[Any, ...], kwargs: Named) -> Any:
    name, options = operation.__name__, dict(kwargs)
    is_builtin = isinstance(operation, _operation.Function)
    in_place = is_builtin and name.endswith("_")
    out: Any = None if in_place else options.pop("out", None)
    if is_builtin:
        signature, skip_if = _SIGNATURES[name.rstrip("_")], None
        given = _bind(name, signature.names, signature.names, signature.defaults, args, options)
        kernel = _kernel_of(name, *(given[key] for key in signature.choices))
    else:
        kernel, skip_if = operation, options.pop("skip_if", None)
        names = kernel._tensors + kernel._scalars
        given = _bind(name, kernel._tensors, names, operation._defaults, args, options)
    arguments = _on_one_device([_listed(given[key]) for key in kernel._tensors + kernel._scalars])

    if in_place:
        _apply_in_place(kernel, arguments)
        return given["x"]
    is_several = isinstance(out, tuple) and not is_builtin
    places = list(map(_listed, out if is_several else [] if out is None else [out]))
    results = apply(kernel, arguments, places, skip_if)
    if out is not None and not is_several:
        return out
    return tuple(results) if len(results) > 1 or is_several else next(iter(results), None)


def _apply_in_place(kernel: Derived, arguments: list[Any]) -> None:
    """The backward pass needs x as it was, so the kernel runs on a copy."""
    name, leaves = kernel.__name__, flatten(arguments)[0]
    refuse_other_modes(name, leaves)
    if not any(map(requires_grad, leaves)):
        apply(kernel, arguments, arguments[:1])
        return
    targets, lengths = flatten(arguments[:1])
    copies = nest((snapshot(x) if isinstance(x, torch.Tensor) else x for x in targets), lengths)
    results = flatten(apply(kernel, copies + arguments[1:]))[0]
    if len(results) != len(targets):
        raise ValueError(f"{name}: x is written, so it must be a list of {len(results)} tensors")
    for place, (x, y) in enumerate(zip(targets, results, strict=True)):
        label = f"{name}: x" + ("" if lengths[0] is None else f"[{place}]")
        if not isinstance(x, torch.Tensor) or x.is_floating_point() < y.is_floating_point():
            raise TypeError(f"{label} must be a tensor that can hold {y.dtype}")
        if x.requires_grad and (x if x._base is None else x._base).is_leaf:
            raise ValueError(f"{label} is a leaf that requires grad, so it cannot change in place")
        if x.shape != y.shape:
            raise ValueError(
                f"{label} has shape {tuple(x.shape)}, but the result has shape {tuple(y.shape)}"
            )
    for x, y in zip(targets, results, strict=True):
        x.copy_(y)
