"""Runs a layer on stand-ins, and writes down the ATen operations behind each tensor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lanewise.torch._fuse import terms
from lanewise.torch._fuse.terms import Term

#: Operations that stand in a term as they were called. One that has no rule ends the recording
#: before it runs, so a trial neither draws a random number nor reads a tensor's values.
_VERBATIM = {
    *("erf", "log_sigmoid_forward", "relu", "rsqrt", "sigmoid", "sqrt", "tanh"),
    *("_log_softmax", "constant_pad_nd", "nll_loss_forward"),
    *("detach", "expand", "stack", "unsqueeze"),
}


class Unrecognized(Exception):
    """Why a layer stays as it is."""


class Call(NamedTuple):
    """A call of a child module that the recording does not look into."""

    child: str
    argument: torch.Tensor
    result: torch.Tensor


class _Value(NamedTuple):
    tensor: torch.Tensor  # held, so that no other takes its id
    term: Term
    steps: frozenset[int]  # those that it depends on


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Hides a trial from the caller's modes and from checkpointing, which counts saved tensors."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        try:
            yield
        except Unrecognized:
            raise
        except Exception as error:  # the layer's own code may raise anything
            raise Unrecognized(f"it raises {type(error).__name__} on stand-ins") from error


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


class Recording(TorchDispatchMode):
    def __init__(self, inputs: Mapping[Any, torch.Tensor]) -> None:
        """`inputs` has each tensor under its term."""
        super().__init__()
        #: The numbers that were added to something: the candidates for an epsilon or an offset.
        self.addends: set[float] = set()
        self.calls: list[Call] = []
        self._values = {id(x): _Value(x, term, frozenset()) for term, x in inputs.items()}
        self._steps: list[str] = []  # all operations but views
        self._shared = set(self._values)  # tensors whose memory something else can see
        self._is_paused = False
        self._autocast = {x.device: autocast_dtype(x.device) for x in inputs.values()}
        # A cast to any other float rounds on purpose, and so is an operation.
        self._floats = {torch.float32, torch.float64}
        for x in inputs.values():
            if x.is_floating_point():
                self._floats |= {x.dtype, autocast_dtype(x.device) or x.dtype}

    def term(self, x: Any) -> Term:
        if isinstance(x, (list, tuple)):
            return tuple(map(self.term, x))
        return self._value(x).term if isinstance(x, torch.Tensor) else x

    def results(self, *tensors: Any) -> tuple[Term, ...]:
        """The terms of what the layer returns, which must account for all that it did."""
        if not all(isinstance(x, torch.Tensor) for x in tensors):
            raise Unrecognized("it returns something other than a tensor")
        if any(x._backward_hooks or x.retains_grad for x, _, _ in self._values.values()):
            raise Unrecognized("it hooks a tensor's gradient")
        used = self._steps_behind(tensors)
        for index, step in enumerate(self._steps):
            if index not in used:
                raise Unrecognized(f"it also computes {step}, beside its result")
        return tuple(map(self.term, tensors))

    def call(self, child: str, function: Callable[..., torch.Tensor], x: torch.Tensor) -> Any:
        """Records a function as one step, whose term is its place among the calls."""
        if not torch.is_grad_enabled():
            raise Unrecognized(f"it calls {child} without gradients")
        if autocast_dtype(x.device) != self._autocast[x.device]:
            raise Unrecognized(f"it calls {child} under an autocast of its own")
        self._is_paused = True
        result = function(x)
        self._is_paused = False
        self._keep(child, [x], [result], [f"call {len(self.calls)}"])
        self._shared |= {id(x), id(result)}
        self.calls.append(Call(child, x, result))
        return result

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        # Autograd detaches what it saves, which may be a value that no term names.
        if self._is_paused or (name == "detach" and id(args[0]) not in self._values):
            return func(*args, **kwargs)
        if name != "detach" and not torch.is_grad_enabled():
            raise Unrecognized(f"it computes {name} without gradients, or in a Function of its own")
        if func._schema.is_mutable:
            if id(args[0]) in self._shared or not name.endswith("_"):
                raise Unrecognized(f"it writes in place, with {name}")
            name = name[:-1]
        made = self._terms_of(name, args, kwargs)
        result = func(*args, **kwargs)
        results = result if isinstance(result, (list, tuple)) else [result]
        operands = args[0] if isinstance(args[0], (list, tuple)) else args
        self._keep(None if func.is_view else name, operands, results, made)
        if func.is_view:
            self._shared |= {id(x) for x in (args[0], *results)}
        return result

    def _value(self, x: torch.Tensor) -> _Value:
        if id(x) not in self._values:
            raise Unrecognized("it reads a tensor that is neither an argument nor a parameter")
        return self._values[id(x)]

    def _steps_behind(self, operands: Sequence[Any]) -> frozenset[int]:
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        return frozenset().union(*(self._value(x).steps for x in tensors))

    def _keep(
        self, step: str | None, operands: Sequence[Any], results: Sequence[Any], made: list[Term]
    ) -> None:
        steps = self._steps_behind(operands)
        if step is not None:
            steps |= {len(self._steps)}
            self._steps.append(step)
        # A norm also returns its statistics, which have no term.
        for result, term in zip(results, made, strict=False):
            self._values[id(result)] = _Value(result, term, steps)

    def _terms_of(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[Term]:
        if name in terms.ARITHMETIC and "rounding_mode" not in kwargs:
            if name == "add":
                self.addends |= {x for x in args if isinstance(x, (int, float))}
            return [terms.ARITHMETIC[name](*map(self.term, args), **kwargs)]
        if name in _VERBATIM:
            return [(name, *map(self.term, args), *kwargs.items())]
        rule = getattr(self, f"_on_{name.lstrip('_')}", None)
        made = rule(*args, **kwargs) if rule is not None else None
        if made is None:
            raise Unrecognized(f"it computes {name}")
        return made if isinstance(made, list) else [made]

    # Rules that need a tensor's shape or dtype. None refuses the arguments.

    def _on_alias(self, x: Any, **_: Any) -> Term:
        return self.term(x)

    _on_clone = _on_alias

    def _on_to_copy(self, x: Any, dtype: Any = None, device: Any = None, **_: Any) -> Term:
        is_plain = dtype in (None, x.dtype) or {dtype, x.dtype} <= self._floats
        return self.term(x) if is_plain and device in (None, x.device) else None

    def _on_view(self, x: Any, shape: Any) -> Term:
        shape = torch.empty(x.shape, device="meta").view(shape).shape
        return self.term(x) if shape == x.shape else ("view", self.term(x), shape)

    _on_unsafe_view = _on_view

    def _on_slice(
        self, x: Any, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1
    ) -> Term:
        taken = range(x.shape[axis])[start:stop:step]
        if len(taken) == x.shape[axis] and (axis % x.ndim == x.ndim - 1 or stop > 2**62):
            return self.term(x)
        # A cut of another axis keeps its bounds, since a longer input would meet them.
        is_row = axis % x.ndim == x.ndim - 1
        return ("slice", self.term(x), taken if is_row else (axis, start, stop, step))

    def _on_split(self, x: Any, size: int, axis: int = 0) -> list[Term]:
        return [self._on_slice(x, axis, at, at + size) for at in range(0, x.shape[axis], size)]

    def _on_split_with_sizes(self, x: Any, sizes: list[int], axis: int = 0) -> list[Term]:
        ends = [sum(sizes[: k + 1]) for k in range(len(sizes))]
        return [self._on_slice(x, axis, end - n, end) for n, end in zip(sizes, ends, strict=True)]

    def _on_cat(self, parts: Any, axis: int = 0) -> Term:
        kept = [self.term(part) for part in parts if part.numel()]
        return kept[0] if len(kept) == 1 else ("cat", *kept, axis % parts[0].ndim)

    def _on_mean(self, x: Any, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
        is_row = keepdim and list(axes or ()) in ([-1], [x.ndim - 1])
        return terms.mean(self.term(x)) if is_row and dtype in (None, *self._floats) else None

    def _on_var(
        self, x: Any, axes: Any = None, *, correction: Any = None, keepdim: bool = False
    ) -> Term:
        if correction != 0 or self._on_mean(x, axes, keepdim) is None:
            return None
        deviation = terms.centered(self.term(x))
        return terms.mean(terms.product(deviation, deviation))

    def _on_native_layer_norm(self, x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Term:
        self.addends.add(eps)
        deviation = terms.centered(self.term(x))
        made = terms.normed(deviation, eps, self.term(weight), self.term(bias))
        return made if len(shape) == 1 else None

    def _on_fused_rms_norm(self, x: Any, shape: Any, weight: Any, eps: float | None) -> Term:
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        self.addends.add(eps)
        return terms.normed(self.term(x), eps, self.term(weight), None) if len(shape) == 1 else None


@functools.lru_cache(4096)
def term_of(
    form: Callable[..., Any], /, *inputs: tuple[Term, torch.Size] | None, **given: Any
) -> Term:
    """What a known formula records, for inputs of these terms and shapes. None if it takes none."""
    tensors = [each and torch.ones(each[1], dtype=torch.float32, device="cpu") for each in inputs]
    named = {each[0]: x for each, x in zip(inputs, tensors, strict=True) if each and x is not None}
    try:
        recording = Recording(named)
        with recording:
            return recording.term(form(*tensors, **given))
    except (RuntimeError, ValueError):  # of shapes that do not fit
        return None
