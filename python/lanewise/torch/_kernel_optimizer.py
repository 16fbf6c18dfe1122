"""A user's kernel as an optimizer."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import torch
from torch.optim.optimizer import ParamsT

from lanewise import _core
from lanewise._kernel import Kernel
from lanewise.torch._optimizer import FusedOptimizer, number
from lanewise.torch._options import Group
from lanewise.torch._signature import parameters_of

_SHAPES = {
    "row_state": _core.Per.rows,
    "column_state": _core.Per.columns,
    "vector_state": _core.Per.vector_elements,
}
_KINDS = "average", "average_of_squares", "other"


def _tuple_lengths(kernel: Kernel) -> dict[str, int]:
    """The hyperparameters that may be tuples: those whose default is one, and `betas`."""
    defaults = {key: x for key, x in kernel._defaults.items() if isinstance(x, tuple)}
    return {"betas": 2} | {key: len(x) for key, x in defaults.items()}


def _entries(key: str, length: int) -> list[str]:
    return [f"{key}[{k}]" for k in range(length)]


class _RuleKernel(_core.Kernel):
    """A user's kernel in a rule's form.

    The scalar state comes first, and `step` is counted. A hyperparameter that may be a tuple is
    followed by a scalar for each entry, and either it or they are absent.
    """

    def __init__(self, kernel: Kernel, scalar_states: list[str], others: list[str]) -> None:
        lengths = _tuple_lengths(kernel)
        self._entries = {key: _entries(key, lengths.get(key, 0)) for key in others}
        scalars = scalar_states + [name for key in others for name in (key, *self._entries[key])]
        super().__init__(kernel.__name__, kernel._tensors, scalars, {})
        self._kernel, self._names = kernel, kernel._tensors + scalars
        self._results = len(kernel._tensors) - 1 + len(set(scalar_states) - {"step"})
        self._counts = "step" in scalar_states

    def _run_body(self, values: list[Any]) -> tuple[Any, ...]:
        kernel, given = self._kernel, dict(zip(self._names, values, strict=True))
        for key, names in self._entries.items():
            entries = tuple(given[name] for name in names)
            if isinstance(kernel._defaults.get(key), tuple) or any(x is not None for x in entries):
                given[key] = entries
        counted = []
        if self._counts:
            given["step"] += 1
            counted.append(given["step"])
        returned = kernel._run_body([given[name] for name in kernel._tensors + kernel._scalars])
        results = returned if isinstance(returned, tuple) else (returned,)
        if returned is None or len(results) != self._results:
            raise ValueError(
                f"{kernel.__name__}: returns {0 if returned is None else len(results)} values, "
                f"but must return {self._results}: the parameter, and then each state"
            )
        # State that this parameter lacks is None, and so may its result be.
        absent = {k for k, name in enumerate(kernel._tensors[1:]) if given[name] is None}
        return *(0 if k in absent else x for k, x in enumerate(results)), *counted


class _RuleAttribute:
    """A class's rule. cloudpickle sends a class of `__main__` by value, and a rule cannot go."""

    def __init__(self, kernel: Kernel, states: list[str], others: list[str]) -> None:
        self._recipe = kernel, states, others
        self.rule = _RuleKernel(kernel, states, others)._rule(len(states))
        self._declared: list[tuple[Any, ...]] = []

    def declare(self, *declaration: Any) -> None:
        self.rule.declare(*declaration)
        self._declared.append(declaration)

    def __get__(self, instance: object, owner: type | None = None) -> _core.Rule:
        return self.rule

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._recipe, self._declared

    def __setstate__(self, declared: list[tuple[Any, ...]]) -> None:
        for declaration in declared:
            self.declare(*declaration)


class KernelOptimizer(FusedOptimizer):
    """Subclass this, and set `kernel` to a @lanewise.kernel.

    The kernel's tensors are the parameter, the gradient and the state, and it returns the new
    parameter and state. A scalar named `step` counts from 1; the other scalars are hyperparameters.
    """

    kernel: ClassVar[Kernel]
    #: The scalars that are state, one number for each parameter. They are returned last.
    scalar_state: ClassVar[tuple[str, ...]] = ()
    #: The tensors with one value for each row, and for each column, of a parameter's last two axes.
    #: They are None for a parameter of under two dimensions, which alone has the `vector_state`.
    row_state: ClassVar[tuple[str, ...]] = ()
    column_state: ClassVar[tuple[str, ...]] = ()
    vector_state: ClassVar[tuple[str, ...]] = ()
    #: For state that does not start at zero: a number, or the name of a hyperparameter.
    initial_state: ClassVar[Mapping[str, float | str]] = {}
    #: What a state holds, for `state_bits`: an "average" of gradients or updates, an
    #: "average_of_squares", or "other".
    state_kinds: ClassVar[Mapping[str, str]] = {}

    _defaults: ClassVar[dict[str, Any]]
    _tuples: ClassVar[dict[str, int]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls, "kernel"):
            return
        kernel, name = cls.kernel, cls.__name__
        if not isinstance(kernel, Kernel) or len(kernel._tensors) < 2:
            raise TypeError(
                f"{name}: kernel must be a @lanewise.kernel of a parameter, a gradient and state"
            )
        if unknown := sorted(set(cls.scalar_state) - set(kernel._scalars)):
            raise TypeError(f"{name}: scalar_state has {unknown[0]!r}, which the kernel lacks")
        states = [key for key in cls.scalar_state if key != "step"]
        states += [key for key in kernel._scalars if key == "step"]
        others = [key for key in kernel._scalars if key not in states]
        made = _RuleAttribute(kernel, states, others)
        state_names = {*kernel._tensors[2:], *states}
        masters = [each.name for each in made.rule.state_lists() if each.is_master]
        # A kernel may be older than this option, and then keeps the name.
        cls._shadowed = frozenset({"state_bits"} & {*others, *state_names})
        taken = {*cls._options, "params", *masters} - cls._shadowed
        clashes = taken & {*others, *state_names} | {"step"} & set(kernel._tensors[2:])
        if clashes:
            raise TypeError(f"{name}: {min(clashes)} is the optimizer's own name; rename it")
        for key, value in cls.initial_state.items():
            if key not in state_names or (isinstance(value, str) and value not in others):
                raise TypeError(
                    f"{name}: initial_state has {key}={value!r}, which the kernel lacks"
                )
        shapes, kinds = cls._shapes_of_state(), cls._kinds_of_state()
        for key in sorted(state_names):
            first = cls.initial_state.get(key, 0)
            first = first if isinstance(first, str) else float(first)
            kind = kinds.get(key, _core.StateKind.unknown)
            made.declare(key, first, shapes.get(key, _core.Per.elements), kind)
        cls._tuples = _tuple_lengths(kernel)
        parameters = inspect.signature(kernel).parameters
        cls._defaults = {key: parameters[key].default for key in others}
        cls._rule = made  # type: ignore[assignment]
        if inspect.unwrap(cls.__init__) is KernelOptimizer.__init__:
            cls._declare(parameters_of(KernelOptimizer.__init__) + [parameters[k] for k in others])

    @classmethod
    def _shapes_of_state(cls) -> dict[str, _core.Per]:
        shapes: dict[str, _core.Per] = {}
        for attribute, per in _SHAPES.items():
            for key in getattr(cls, attribute):
                if key in shapes or key not in cls.kernel._tensors[2:]:
                    fault = "is listed twice" if key in shapes else "the kernel lacks"
                    raise TypeError(f"{cls.__name__}: {attribute} has {key!r}, which {fault}")
                shapes[key] = per
        return shapes

    @classmethod
    def _kinds_of_state(cls) -> dict[str, _core.StateKind]:
        for key, kind in cls.state_kinds.items():
            if key not in cls.kernel._tensors[2:]:
                raise TypeError(f"{cls.__name__}: state_kinds has {key!r}, which the kernel lacks")
            if kind not in _KINDS:
                raise TypeError(
                    f"{cls.__name__}: state_kinds[{key!r}] is {kind!r}, but must be one of {_KINDS}"
                )
        return {key: _core.StateKind[kind] for key, kind in cls.state_kinds.items()}

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        """Hyperparameters go by name, or in the kernel's order."""
        name = type(self).__name__
        if not hasattr(self, "_defaults"):
            raise TypeError(f"{name}: has no kernel; subclass it and set `kernel`")
        if len(args) > len(self._defaults):
            raise TypeError(f"{name}: takes {len(self._defaults)} hyperparameters, got {len(args)}")
        defaults = dict(zip(self._defaults, args, strict=False))
        for key, default in self._defaults.items():
            if key in defaults and key in kwargs:
                raise TypeError(f"{name}: {key} is given twice")
            if defaults.setdefault(key, kwargs.pop(key, default)) is inspect.Parameter.empty:
                raise TypeError(f"{name}: {key} is missing")
        super().__init__(params, defaults, **kwargs)
        self._hyperparameters_by_group()  # refuses a tuple of the wrong length now

    def _hyperparameters(self, group: Group) -> list[Any]:
        values: list[Any] = []
        for key in self._defaults:
            value, length = group[key], self._tuples.get(key)
            if isinstance(value, tuple | list):
                if len(value) != length:
                    self._refuse(key, value)
                values += [None, *value]
            elif length is None:
                values.append(value)
            elif isinstance(self._defaults[key], tuple):
                self._refuse(key, value)
            else:
                values += [value, *[None] * length]
        return [number(x) if isinstance(x, torch.Tensor) else x for x in values]

    def _refuse(self, key: str, value: Any) -> NoReturn:
        length = self._tuples.get(key)
        need = "a number, as its default is no tuple" if length is None else f"a tuple of {length}"
        raise ValueError(f"{type(self).__name__}: {key} is {value!r}, but must be {need}")
