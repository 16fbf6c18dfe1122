"""A function that applies rotary position embeddings, to one tensor or to queries and keys."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

import lanewise as lw
from lanewise.torch._fuse import guards, stand_ins
from lanewise.torch._fuse.recording import (
    Recording,
    Unrecognized,
    autocast_dtype,
    isolated,
    term_of,
)

Function = Callable[..., Any]
_MOST_TRIALS = 64
#: The types of further arguments that a plan can be kept for.
_OPTIONS = {int, bool, type(None)}

#: The ways from a model's table to one as wide as the part that turns.
_WIDENINGS: list[Function] = [
    lambda table: table,
    lambda table: table[..., : table.shape[-1] // 2].repeat_interleave(2, dim=-1),
]


def _table(table: torch.Tensor, axis: int | None, widen: Function) -> Any:
    return widen(table if axis is None else table.unsqueeze(axis))


def _form(x: Any, cos: Any, sin: Any, *, axis: Any, widen: Function, interleaved: bool) -> Any:
    cos, sin = _table(cos, axis, widen), _table(sin, axis, widen)
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        turned = torch.stack([-turning[..., 1::2], turning[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = turning.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return torch.cat([turning * cos + turned * sin, rest], -1)


def _run(dtypes: list[Any], like: list[Any], axis: Any, widen: Function, interleaved: bool) -> Any:
    layers = [guards.giving(dtype, lw.rope, x) for dtype, x in zip(dtypes, like, strict=True)]
    count, fewest_axes = len(layers), min(x.ndim for x in like)

    def run(*args: Any, **_: Any) -> Any:
        cos, sin = args[count : count + 2]
        # One row of positions for the whole batch broadcasts without a view.
        fits = (
            axis == 1 and cos.ndim == sin.ndim < fewest_axes and cos.shape[0] == sin.shape[0] == 1
        )
        cos, sin = (
            _table(cos, None if fits else axis, widen),
            _table(sin, None if fits else axis, widen),
        )
        # On a GPU, two calls take the host less time than one on a list.
        first = layers[0](args[0], cos, sin, interleaved=interleaved)
        if count == 1:
            return first
        return first, layers[1](args[1], cos, sin, interleaved=interleaved)

    return run


def _match(function: Function, tensors: list[Any], rest: Any, kwargs: dict[str, Any]) -> Any:
    """The fused function. `tensors` are stand-ins for those that turn, then for cos and sin."""
    with Recording({f"input {k}": x for k, x in enumerate(tensors)}) as recording:
        result = function(*tensors, *rest, **kwargs)
    *turning, cos, sin = tensors
    results = result if isinstance(result, tuple) and len(turning) == 2 else (result,)
    found = recording.results(*results)
    axes = [1, 2, None, 0, -2, -3] if cos.ndim > 1 else [None]
    for widen, interleaved, axis in itertools.product(_WIDENINGS, [False, True], axes):
        form = functools.partial(term_of, _form, axis=axis, widen=widen, interleaved=interleaved)
        inputs = ([(recording.term(t), t.shape) for t in (x, cos, sin)] for x in turning)
        if found == tuple(form(*each) for each in inputs):
            return _run([each.dtype for each in results], turning, axis, widen, interleaved)
    raise Unrecognized("its operations are no formula that lanewise has")


class Rope:
    """Takes the function's place. As a `Layer` does, it records each new kind of call."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._plans: dict[Any, Function] = {}
        with isolated(), torch.autocast("cpu", enabled=False):
            self._count = self._recognize()

    def _recognize(self) -> int:
        """How many tensors the function takes."""
        target = getattr(self._function, "forward", self._function)  # `kernels` makes it a module
        parameters = inspect.signature(target).parameters.values()
        count = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        if count not in (3, 4):
            raise Unrecognized("it does not take one or two tensors, then cos and sin")
        # There are as many heads as positions, since either may come first.
        shapes = [(3, 3, 3, 16)] * (count - 2) + [(3, 3, 16)] * 2
        tensors = [stand_ins.tensor(str(k), shape) for k, shape in enumerate(shapes)]
        run = _match(self._function, tensors, (), {})
        stand_ins.confirm(lambda: self._function(*tensors), lambda: run(*tensors), tensors)
        return count

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors, rest = args[: self._count], args[self._count :]
        options = (*rest, *kwargs.values())
        if (
            len(tensors) < self._count
            or not _OPTIONS.issuperset(map(type, options))
            or (kinds := guards.kinds_of(tensors)) is None
            or args[0] is None
        ):
            return self._function(*args, **kwargs)
        key = (kinds, autocast_dtype(args[0].device), options, *kwargs)
        run = self._plans.get(key)
        if run is None:
            run = self._function
            if len(self._plans) < _MOST_TRIALS:
                run = self._plans[key] = self._plan(tensors, rest, kwargs)
        if run is not self._function:
            try:
                return run(*args, **kwargs)
            except ValueError:  # as for tables that would broadcast the tensors
                pass
        return self._function(*args, **kwargs)

    def _plan(self, tensors: Any, rest: Any, kwargs: dict[str, Any]) -> Any:
        if any(x is None for x in tensors):
            return self._function
        try:
            guards.require_supported(*tensors)
            with isolated():
                shapes = [(*[2] * (x.ndim - 1), x.shape[-1]) for x in tensors]
                small = [
                    stand_ins.tensor("x", shape, x.dtype, x.device)
                    for x, shape in zip(tensors, shapes, strict=True)
                ]
                return _match(self._function, small, rest, kwargs)
        except Unrecognized:
            return self._function
