"""A user's kernel as an optimizer."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from lanewise import _core
from lanewise._kernel import Kernel
from lanewise.torch._optimizer import FusedOptimizer, Group, number
from lanewise.torch._signature import parameters_of


class _RuleKernel(_core.Kernel):
    """A user's kernel in a rule's form: the scalar state comes first, and `step` is counted."""

    def __init__(self, kernel: Kernel, scalar_states: list[str], others: list[str]) -> None:
        super().__init__(kernel.__name__, kernel._tensors, scalar_states + others, {})
        self._kernel, self._names = kernel, kernel._tensors + scalar_states + others
        self._results = len(kernel._tensors) - 1 + len(set(scalar_states) - {"step"})
        self._counts = "step" in scalar_states

    def _run_body(self, values: list[Any]) -> tuple[Any, ...]:
        kernel, given = self._kernel, dict(zip(self._names, values, strict=True))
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
        return *results, *counted


class _RuleAttribute:
    """A class's rule. cloudpickle sends a class of `__main__` by value, and a rule cannot go."""

    def __init__(self, kernel: Kernel, states: list[str], others: list[str]) -> None:
        self._recipe = kernel, states, others
        self.rule = _RuleKernel(kernel, states, others)._rule(len(states))
        self._firsts: list[tuple[str, float | str]] = []

    def declare(self, key: str, first: float | str) -> None:
        self.rule.declare(key, first)
        self._firsts.append((key, first))

    def __get__(self, instance: object, owner: type | None = None) -> _core.Rule:
        return self.rule

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._recipe, self._firsts

    def __setstate__(self, firsts: list[tuple[str, float | str]]) -> None:
        for key, first in firsts:
            self.declare(key, first)


class KernelOptimizer(FusedOptimizer):
    """Subclass this, and set `kernel` to a @lanewise.kernel.

    The kernel's tensors are the parameter, the gradient and the state, and it returns the new
    parameter and state. A scalar named `step` counts from 1; the other scalars are hyperparameters.
    """

    kernel: ClassVar[Kernel]
    #: The scalars that are state, one number for each parameter. They are returned last.
    scalar_state: ClassVar[tuple[str, ...]] = ()
    #: For state that does not start at zero: a number, or the name of a hyperparameter.
    initial_state: ClassVar[Mapping[str, float | str]] = {}

    _defaults: ClassVar[dict[str, Any]]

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
        taken = {*cls._options, "params", *masters}
        clashes = taken & {*others, *state_names} | {"step"} & set(kernel._tensors[2:])
        if clashes:
            raise TypeError(f"{name}: {min(clashes)} is the optimizer's own name; rename it")
        for key, value in cls.initial_state.items():
            if key not in state_names or (isinstance(value, str) and value not in others):
                raise TypeError(
                    f"{name}: initial_state has {key}={value!r}, which the kernel lacks"
                )
            made.declare(key, value if isinstance(value, str) else float(value))
        parameters = inspect.signature(kernel).parameters
        cls._defaults = {key: parameters[key].default for key in others}
        cls._rule = made  # type: ignore[assignment]
        if inspect.unwrap(cls.__init__) is KernelOptimizer.__init__:
            cls._declare(parameters_of(KernelOptimizer.__init__) + [parameters[k] for k in others])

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

    def _hyperparameters(self, group: Group) -> list[Any]:
        values = [group[key] for key in self._defaults]
        return [number(x) if isinstance(x, torch.Tensor) else x for x in values]
