"""The options that every fused optimizer takes beside PyTorch's, and their checks."""

from __future__ import annotations

import inspect
import operator
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from lanewise import _core
from lanewise._state_layout import StateLayout
from lanewise.torch import _coded, _signature, _state

Group = dict[str, Any]

# Not all of PyTorch's classes have these three, but all of ours take them.
_FLAGS = {"foreach": None, "fused": None, "capturable": False}


class OptimizerWithOptions(torch.optim.Optimizer):
    """The base of FusedOptimizer, which adds the step."""

    _rule: ClassVar[_core.Rule]
    # Kept out of param_groups, where a distributed checkpoint would insist on them.
    _options: ClassVar[tuple[str, ...]] = (
        "max_grad_norm",
        "state_dtype",
        "rounding",
        "seed",
        "master_weights",
        "state_bits",
        "other_state_keys",
    )

    #: Those of the options whose names a user's kernel has taken for itself.
    _shadowed: ClassVar[frozenset[str]] = frozenset()

    max_grad_norm: float | None = None
    state_dtype: torch.dtype | None = None
    rounding = "nearest_even"
    seed = 0
    master_weights = False
    state_bits: int | None = None
    #: State that other code keeps in this optimizer, which a checkpoint may therefore hold.
    other_state_keys: Sequence[str] = ()

    _last_layout: StateLayout | None = None

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | str | None = None,
        rounding: str | None = None,
        seed: int = 0,
        master_weights: bool = False,
        state_bits: int | None = None,
        **kwargs: Any,
    ) -> None:
        name = type(self).__name__
        self._check_limit(max_grad_norm)
        if rounding not in (None, "nearest_even", "stochastic"):
            raise ValueError(
                f"{name}: rounding is {rounding!r}, but must be 'nearest_even' or 'stochastic'"
            )
        if not hasattr(seed, "__index__"):
            raise TypeError(f"{name}: seed is {seed!r}, but must be an integer")
        if state_bits is not None and not (isinstance(state_bits, int) and 0 < state_bits <= 64):
            raise ValueError(f"{name}: state_bits is {state_bits!r}, but must be 8 or None")
        self.max_grad_norm = max_grad_norm
        self.state_dtype = _state.parse_state_dtype(name, state_dtype)
        self.rounding, self.seed = rounding or "nearest_even", operator.index(seed)
        self.master_weights, self.state_bits = bool(master_weights), state_bits

        fused, own = kwargs.get("fused"), inspect.signature(super().__init__).parameters
        for flag in _FLAGS.keys() - own.keys():
            kwargs.pop(flag, None)
        super().__init__(params, *args, **kwargs)
        if fused:
            self._step_supports_amp_scaling = True
        self._check_state_bits()
        squares = [each.name for each in self._layout().lists if each.may_hold_squares]
        if squares and self.state_dtype == torch.float16:
            warnings.warn(
                f"{name}: state_dtype is float16, in which the square of a gradient under 2e-4 "
                f"underflows to zero. If {' or '.join(squares)} holds such squares, the weights "
                "will move much too far. bfloat16 has the same size and float32's range",
                stacklevel=3,
            )

    @classmethod
    def _declare(cls, own: list[inspect.Parameter]) -> None:
        """The constructor's signature: the class's own parameters, then what all classes take."""
        flags = [
            inspect.Parameter(
                key, inspect.Parameter.KEYWORD_ONLY, default=x, annotation=bool | None
            )
            for key, x in _FLAGS.items()
        ]
        _signature.declare(
            cls, own + flags + _signature.parameters_of(OptimizerWithOptions.__init__)
        )

    def add_param_group(self, param_group: Group) -> None:
        """As PyTorch's, which would keep one of our options in a group and never read it."""
        name = type(self).__name__
        for key in OptimizerWithOptions._options if isinstance(param_group, dict) else ():
            value = param_group.get(key)
            if key == "state_dtype":
                value = _state.parse_state_dtype(name, value)
            # ZeroRedundancyOptimizer repeats the constructor's arguments in each group.
            if value is not None and value != getattr(self, key) and key not in self._shadowed:
                raise ValueError(
                    f"{name}: group {len(self.param_groups)} has {key}, which is "
                    "an option of the whole optimizer; pass it to the constructor"
                )
        super().add_param_group(param_group)

    def _layout(self) -> StateLayout:
        """For the options as they are now."""
        options = self.state_dtype, self.rounding, self.seed, self.master_weights, self.state_bits
        layout = self._last_layout
        if layout is None or layout.options != options:
            if layout is not None and layout.options[-1] != self.state_bits:
                self._on_new_state_bits()
            layout = self._last_layout = StateLayout(self._rule, options)
        return layout

    def _on_new_state_bits(self) -> None:
        raise NotImplementedError

    def _parameters(self) -> list[torch.Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _check_limit(self, limit: float | None) -> None:
        if limit is not None and not limit > 0:
            name = type(self).__name__
            raise ValueError(f"{name}: max_grad_norm is {limit}, but must be positive")

    def _check_state_bits(self) -> None:
        if self.state_bits is not None:
            layout = self._layout()
            layout.check_state_bits(self.param_groups)
            for place, param in enumerate(self._parameters()):
                where = f"{type(self).__name__}: params[{place}]"
                _coded.check_parameter(where, param, layout.codings[0])
