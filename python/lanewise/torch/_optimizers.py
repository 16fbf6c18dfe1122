"""The built-in optimizers. Their formulas are in the core, under the same names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from lanewise import _core
from lanewise.torch._optimizer import FusedOptimizer, number
from lanewise.torch._options import Group
from lanewise.torch._signature import parameters_of
from lanewise.torch._state import Made

_RULES = _core.built_in_rules()

# PyTorch keeps these hyperparameters in pairs.
_PAIRED = {
    "beta1": ("betas", 0),
    "beta2": ("betas", 1),
    "eta_minus": ("etas", 0),
    "eta_plus": ("etas", 1),
    "step_size_min": ("step_sizes", 0),
    "step_size_max": ("step_sizes", 1),
}


class _BuiltIn(FusedOptimizer):
    #: For each hyperparameter: its key in a group, its place in a pair, and its conversion.
    _sources: ClassVar[list[tuple[str, int | None, Any]]]

    def __init_subclass__(cls, rule: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if rule is not None:
            cls._rule, defaults = _RULES[rule]
            cls._sources = []
            for name, default in defaults.items():
                key, place = _PAIRED.get(name, (name, None))
                cls._sources.append((key, place, bool if isinstance(default, bool) else number))
            pytorchs = [base for base in cls.__bases__ if not issubclass(base, FusedOptimizer)]
            cls._declare(parameters_of((pytorchs or [cls])[0].__init__))  # type: ignore[misc]

    def _hyperparameters(self, group: Group) -> list[Any]:
        return [
            convert(group[key] if place is None else group[key][place])
            for key, place, convert in self._sources
        ]


class Adam(_BuiltIn, torch.optim.Adam, rule="adam"):
    """torch.optim.Adam as one fused step."""


class AdamW(_BuiltIn, torch.optim.AdamW, rule="adamw"):
    """torch.optim.AdamW as one fused step."""


#: SGD's buffer, plain or in 8 bits.
_BUFFER = ("momentum_buffer", "momentum_buffer_codes", "momentum_buffer_scales")


class SGD(_BuiltIn, torch.optim.SGD, rule="sgd"):
    """torch.optim.SGD as one fused step."""

    _optional_state = (*_BUFFER, "momentum_started")

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        super().__init__(params, *args, **kwargs)
        super()._check_state_bits()

    def _check_state_bits(self) -> None:
        """Only the constructor asks for momentum. A schedule or a checkpoint may take it away."""
        if any("momentum_buffer" in self._layout().keys(group) for group in self.param_groups):
            super()._check_state_bits()

    def _make_state(self, group: Group, params: list[torch.Tensor], made: list[Made]) -> None:
        """PyTorch has no flag: there, a buffer that exists has started."""
        has_flag = "momentum_started" in self._layout().keys(group)
        for state in filter(None, map(self.state.get, params)):
            if state.get("momentum_buffer") is None and "momentum_buffer_codes" not in state:
                state.pop("momentum_started", None)
            elif has_flag:
                state.setdefault("momentum_started", 1.0)
        super()._make_state(group, params, made)

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's form, where a buffer that has seen no gradient does not exist."""
        saved = super().state_dict()
        for name, state in saved["state"].items():
            if "momentum_started" in state:
                state = saved["state"][name] = dict(state)
                if not state.pop("momentum_started"):
                    for key in _BUFFER:
                        state.pop(key, None)
        return saved


class ASGD(_BuiltIn, torch.optim.ASGD, rule="asgd"):
    """torch.optim.ASGD as one fused step."""


class Adagrad(_BuiltIn, torch.optim.Adagrad, rule="adagrad"):
    """torch.optim.Adagrad as one fused step."""

    #: Until the first step or load: the form that each parameter had in the constructor.
    _early_forms: Mapping[torch.Tensor, tuple[Any, ...]] = {}

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        super().__init__(params, *args, **kwargs)
        # PyTorch's has its state from the start, and fails on a checkpoint that lacks some.
        self.state.clear()
        for group in self.param_groups:
            self._make_state(group, [p for p in group["params"] if not p.is_meta], [])
        self._early_forms = {param: _form_of(param) for param in self._parameters()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._early_forms = {}

    def _renew_state(self) -> None:
        """The model may have been materialized, moved or cast since the constructor."""
        super()._renew_state()
        forms, self._early_forms = self._early_forms, {}
        stale = {p for p, form in forms.items() if p.is_meta or _form_of(p) != form}
        for param in stale:
            if not self.state.get(param, {}).get("step"):  # or else other code has put it there
                self.state.pop(param, None)
        for group in self.param_groups if stale else ():
            self._make_state(group, [param for param in group["params"] if param in stale], [])


def _form_of(param: torch.Tensor) -> tuple[Any, ...]:
    return param.device, param.dtype, param.shape


class RMSprop(_BuiltIn, torch.optim.RMSprop, rule="rmsprop"):
    """torch.optim.RMSprop as one fused step."""


class Adadelta(_BuiltIn, torch.optim.Adadelta, rule="adadelta"):
    """torch.optim.Adadelta as one fused step."""


class Rprop(_BuiltIn, torch.optim.Rprop, rule="rprop"):
    """torch.optim.Rprop as one fused step."""


class Adamax(_BuiltIn, torch.optim.Adamax, rule="adamax"):
    """torch.optim.Adamax as one fused step."""


class NAdam(_BuiltIn, torch.optim.NAdam, rule="nadam"):
    """torch.optim.NAdam as one fused step."""


class RAdam(_BuiltIn, torch.optim.RAdam, rule="radam"):
    """torch.optim.RAdam as one fused step."""


class _NotPyTorchs(_BuiltIn):
    """An optimizer that has no class of PyTorch's to check its arguments."""

    def __init__(self, params: ParamsT, defaults: Group, **options: Any) -> None:
        name = type(self).__name__
        for key in "lr", "eps", "weight_decay":
            if not 0 <= (value := defaults.get(key, 0)) < math.inf:
                raise ValueError(f"{name}: {key} is {value}, but must be finite and not negative")
        if len(betas := defaults["betas"]) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{name}: betas is {betas}, but must be two numbers in [0, 1)")
        super().__init__(params, defaults, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Other libraries' checkpoints lack some of our switches."""
        super().__setstate__(state)
        switches = {key: x for key, x in self.defaults.items() if isinstance(x, bool)}
        for group in self.param_groups:
            group.update(switches | group)


class Lion(_NotPyTorchs, rule="lion"):
    """Steps by the sign of the momentum, with decoupled weight decay."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, **options)


class LAMB(_NotPyTorchs, rule="lamb"):
    """AdamW's update, times the ratio of the parameter's norm to the update's if `adapt`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        bias_correction: bool = True,
        adapt: bool = True,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        switches = {"bias_correction": bias_correction, "adapt": adapt, "maximize": maximize}
        super().__init__(params, numbers | switches, **options)


class FusedAdam(_NotPyTorchs, rule="fused_adam"):
    """Adam with the arguments and defaults of apex's and DeepSpeed's FusedAdam."""

    _options = (*FusedOptimizer._options, "set_grad_none")

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        self.set_grad_none = set_grad_none
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        switches = {"bias_correction": bias_correction, "adam_w_mode": bool(adam_w_mode)}
        switches |= {"amsgrad": amsgrad, "maximize": maximize}
        super().__init__(params, numbers | switches, **options)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes apex's form, in which a group has the step count of all its parameters."""
        groups = [dict(group) for group in state_dict["param_groups"]]
        states = dict(state_dict["state"])
        for group in groups:
            if (step := group.pop("step", None)) is not None:
                for name in states.keys() & group["params"]:
                    states[name] = {"step": float(step), **states[name]}
        super().load_state_dict({**state_dict, "state": states, "param_groups": groups})
