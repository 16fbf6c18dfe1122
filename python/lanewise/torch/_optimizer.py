"""What every fused optimizer shares."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import (
    ParamsT,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from lanewise import _core
from lanewise.torch import _checkpoint, _signature, _state
from lanewise.torch._clip import clip_grads_with_norm_, get_total_norm
from lanewise.torch._sharding import Shards, is_distributed, local, placed_like, whole
from lanewise.torch._support import as_real, warn_of_fallback, why_unsupported
from lanewise.torch._unscale import unscale_gradients

Group = dict[str, Any]
Gradients = dict[torch.Tensor, torch.Tensor]

# Not all of PyTorch's classes have these three, but all of ours take them.
_FLAGS = {"foreach": None, "fused": None, "capturable": False}


def number(value: float | torch.Tensor) -> float | torch.Tensor:
    """A hyperparameter as a kernel takes it. One on a GPU stays there, for the kernel to read."""
    return value if isinstance(value, torch.Tensor) and not value.is_cpu else float(value)


class FusedOptimizer(torch.optim.Optimizer):
    """Runs a rule as the fused step. It comes before PyTorch's own class among the bases."""

    _rule: ClassVar[_core.Rule]
    #: The rule's state in its order, and that of it which a checkpoint may lack.
    _state_names: ClassVar[tuple[str, ...]]
    _optional_state: ClassVar[tuple[str, ...]] = ()
    _overrides_step: ClassVar[bool] = False
    # Kept out of param_groups, where a distributed checkpoint would insist on them.
    _options: ClassVar[tuple[str, ...]] = (
        "max_grad_norm",
        "state_dtype",
        "rounding",
        "seed",
        "master_weights",
        "other_state_keys",
    )

    max_grad_norm: float | None = None
    state_dtype: torch.dtype | None = None
    rounding = "nearest_even"
    seed = 0
    master_weights = False
    #: State that other code keeps in this optimizer, which a checkpoint may therefore hold.
    other_state_keys: Sequence[str] = ()

    #: Set for one step by a scaler: the loss scale, and a flag that skips the step.
    grad_scale: torch.Tensor | None  # no default: PyTorch's scaler multiplies by what it finds
    found_inf: torch.Tensor | float | None = None
    #: Whether any parameter had a gradient in the last step.
    had_gradients = False

    # Made when first needed, so that a copy or an unpickled optimizer makes its own.
    _plain_stepper: _core.Stepper | None = None
    _steppers: dict[torch.device, _core.Stepper] | None = None
    _outcome: tuple[torch.Tensor, torch.Tensor] | None = None
    _shards: dict[torch.device, Shards] | None = None

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | str | None = None,
        rounding: str | None = None,
        seed: int = 0,
        master_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        name = type(self).__name__
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"{name}: max_grad_norm is {max_grad_norm}, but must be positive")
        if rounding not in (None, "nearest_even", "stochastic"):
            raise ValueError(
                f"{name}: rounding is {rounding!r}, but must be 'nearest_even' or 'stochastic'"
            )
        if not hasattr(seed, "__index__"):
            raise TypeError(f"{name}: seed is {seed!r}, but must be an integer")
        self.max_grad_norm = max_grad_norm
        self.state_dtype = _state.parse_state_dtype(name, state_dtype)
        self.rounding, self.seed = rounding or "nearest_even", operator.index(seed)
        self.master_weights = bool(master_weights)

        fused, own = kwargs.get("fused"), inspect.signature(super().__init__).parameters
        for flag in _FLAGS.keys() - own.keys():
            kwargs.pop(flag, None)
        super().__init__(params, *args, **kwargs)
        if fused:
            self._step_supports_amp_scaling = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._overrides_step = inspect.unwrap(cls.step) is not inspect.unwrap(FusedOptimizer.step)

    @classmethod
    def _declare(cls, own: list[inspect.Parameter]) -> None:
        """The constructor's signature: the class's own parameters, then what all classes take."""
        flags = [
            inspect.Parameter(
                key, inspect.Parameter.KEYWORD_ONLY, default=x, annotation=bool | None
            )
            for key, x in _FLAGS.items()
        ]
        _signature.declare(cls, own + flags + _signature.parameters_of(FusedOptimizer.__init__))

    def add_param_group(self, param_group: Group) -> None:
        """As PyTorch's, which would keep one of our options in a group and never read it."""
        name = type(self).__name__
        for key in FusedOptimizer._options if isinstance(param_group, dict) else ():
            value = param_group.get(key)
            if key == "state_dtype":
                value = _state.parse_state_dtype(name, value)
            # ZeroRedundancyOptimizer repeats the constructor's arguments in each group.
            if value is not None and value != getattr(self, key):
                raise ValueError(
                    f"{name}: group {len(self.param_groups)} has {key}, which is "
                    "an option of the whole optimizer; pass it to the constructor"
                )
        super().add_param_group(param_group)

    def _hyperparameters(self, group: Group) -> list[Any]:
        """The rule's scalars after its state."""
        raise NotImplementedError

    def _state_keys(self, group: Group) -> tuple[str | None, ...]:
        """The rule's state in its order, with None for what this group does not use."""
        return self._state_names

    def _initial_state(self, group: Group, state: dict[str, Any]) -> dict[str, Any]:
        """The first value of the state that does not start at zero, given the state so far."""
        return {}

    def _all_keys(self, group: Group) -> tuple[str | None, ...]:
        """The rule's state, and then what low precision adds."""
        masters = ("master", "master_remainder") if self.master_weights else (None, None)
        counts = self.rounding == "stochastic" and "step" not in self._state_names
        return *self._state_keys(group), *masters, "step" if counts else None

    @property
    def _scale(self) -> torch.Tensor | None:
        return getattr(self, "grad_scale", None)

    @functools.cached_property
    def _stepping(self) -> threading.Lock:
        """A launch lets other threads run, and they must not bind its plan again meanwhile."""
        return vars(self).setdefault("_stepping", threading.Lock())  # type: ignore[no-any-return]

    @property
    def grad_norm(self) -> torch.Tensor:
        """The last step's gradient norm, unscaled and before clipping. It changes in place.

        It is measured only with `max_grad_norm` or a scaler's fused step, and is NaN until then.
        """
        return (self._outcome or self._place_outcome(self._parameters()))[0]

    @property
    def step_skipped(self) -> torch.Tensor:
        """1 if the last step was skipped, and otherwise 0. It changes in place."""
        return (self._outcome or self._place_outcome(self._parameters()))[1]

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch's wrapper costs as much as a short step, so it runs only if something listens."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
            listens = (
                torch.autograd.profiler._is_profiler_enabled
                or self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
            )
            return (observed if listens else func)(self, *args, **kwargs)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One step. With `max_grad_norm` or a scaler, it is skipped if a gradient is not finite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():  # it is fused already, and cannot be traced
            torch.compiler.disable(self._step)()
        else:
            self._step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's."""
        for param in self._parameters() if self.master_weights else ():
            _state.drop_stale_master(self.state.get(param, {}), param)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As PyTorch's, but state keeps its dtype, and state that does not fit is refused."""
        with _checkpoint.exact_state(self):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        kept = (*self._options, "_step_supports_amp_scaling")
        return super().__getstate__() | {k: v for k, v in vars(self).items() if k in kept}

    def _parameters(self) -> list[torch.Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _place_outcome(self, params: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        device = params[0].device if params else torch.device("cpu")
        is_wide = any(p.dtype in (torch.float64, torch.complex128) for p in params)
        dtype = torch.float64 if is_wide else torch.float32
        known = self._outcome
        if known is None or (known[0].device, known[0].dtype) != (device, dtype):
            with torch.inference_mode(False):  # a logger may be the first to ask
                known = self._outcome = (
                    torch.full((), math.nan, dtype=dtype, device=device),
                    torch.zeros((), dtype=torch.float32, device=device),
                )
        return known

    def _run(
        self, stepper: _core.Stepper, tensors: Any, *step_inputs: Any, shards: Shards | None = None
    ) -> None:
        by_group = [self._hyperparameters(group) for group in self.param_groups]
        precision = self.rounding == "stochastic", self.seed % 2**64, self.master_weights
        inputs: tuple[Any, ...] = *step_inputs, *precision, shards
        stepper.run(tensors, list(zip(*by_group, strict=True)), *inputs)
        self.had_gradients = True

    def _step(self) -> None:
        with self._stepping:
            if not self._step_plain():
                self._step_in_general()

    def _step_plain(self) -> bool:
        """The steady step: plain real tensors on one device, whose state exists."""
        stepper, groups = self._plain_stepper, self.param_groups
        if stepper is None or any(group.get("differentiable") for group in groups):
            return False
        tensors = _core.Walk([(g["params"], self._all_keys(g)) for g in groups], self.state)
        try:
            inputs = self.max_grad_norm, self._scale, self.found_inf, *(self._outcome or ())
            self._run(stepper, tensors, *inputs)
        except (TypeError, ValueError):  # nothing was written; if it is a fault, it is raised again
            return False
        return True

    def _step_in_general(self) -> None:
        self._plain_stepper = None
        grads = {
            p: placed_like(grad, p) for p in self._parameters() if (grad := p.grad) is not None
        }
        params = list(grads)
        grad_norm, skipped = self._place_outcome(params or self._parameters())
        if not params:
            self.had_gradients = False
            grad_norm.zero_()
            skipped.zero_()
            return
        reason = why_unsupported([*params, *grads.values()])
        if any(group.get("differentiable") for group in self.param_groups):
            reason = "the step is to be differentiable"
        if reason is not None:
            self._step_with_pytorch(reason)
            return

        self._refuse_repeats(grads)
        for group in self.param_groups:
            self._make_state(group, [param for param in group["params"] if param in grads])
        devices = list(dict.fromkeys(param.device for param in params))
        if len(devices) > 1:
            self._step_across(devices, grads)
        else:
            scale, found_inf = (_on(devices[0], x) for x in (self._scale, self.found_inf))
            inputs = self.max_grad_norm, scale, found_inf, grad_norm, skipped
            stepper = self._step_on(devices[0], grads, *inputs)
            if not any(param.is_complex() or is_distributed(param) for param in params):
                self._plain_stepper = stepper
        torch.autograd.graph.increment_version(list(filter(is_distributed, params)))

    def _refuse_repeats(self, grads: Gradients) -> None:
        first: dict[torch.Tensor, int] = {}
        for place, param in enumerate(self._parameters()):
            if first.setdefault(param, place) != place and param in grads:
                raise ValueError(
                    f"{type(self).__name__}: params[{place}] is params[{first[param]}] again; "
                    "list a tied weight once, as model.parameters() does"
                )

    def _step_across(self, devices: list[torch.device], grads: Gradients) -> None:
        """The devices share one norm and one decision. The clip factor rides in the scale."""
        grad_norm, skipped = self.grad_norm, self.step_skipped
        scale = _on(skipped.device, self._scale)
        skip = torch.as_tensor(self.found_inf if self.found_inf is not None else 0).to(skipped) != 0
        if scale is not None or self.max_grad_norm is not None:
            scale = torch.ones_like(skipped) if scale is None else scale
            grad_norm.copy_(whole(get_total_norm(grads.values())) / scale)
            skip = skip | ~grad_norm.isfinite()
            if self.max_grad_norm is not None:
                scale = scale / (self.max_grad_norm / (grad_norm + 1e-6)).clamp(max=1)
        for device in devices:
            self._step_on(device, grads, None, _on(device, scale), skip.to(device), None, None)
        skipped.copy_(skip)

    def _step_with_pytorch(self, reason: str) -> None:
        """Unscales, clips and steps one after another. This does write to the gradients."""
        name = type(self).__name__
        step: Any = super().step.__func__  # type: ignore[attr-defined]
        if step.__qualname__ == "Optimizer.step":
            raise RuntimeError(
                f"{name}: {reason}, and PyTorch has no such optimizer to run instead"
            )
        if self.state_dtype or self.master_weights or self.rounding == "stochastic":
            raise RuntimeError(
                f"{name}: {reason}, and PyTorch's own code has no state_dtype, master_weights or "
                "stochastic rounding"
            )
        warn_of_fallback(name, reason)
        self.had_gradients = True
        flags = [] if self.found_inf is None else [self.found_inf]
        if self._scale is not None:
            flags += unscale_gradients(self, self._scale.reciprocal(), True).values()
        if self.max_grad_norm is not None:
            grads = [grad for param in self._parameters() if (grad := param.grad) is not None]
            values = [g.coalesce().values() if g.is_sparse else g for g in grads]
            norm = whole(get_total_norm(values))
            self.grad_norm.copy_(norm)
            flags.append(~norm.isfinite())
        skip = any(flags)
        self.step_skipped.fill_(skip)
        if skip:
            return
        if self.max_grad_norm is not None:
            clip_grads_with_norm_(self._parameters(), self.max_grad_norm, norm)
        with self._without_scaler():  # and without the hooks, which have fired already
            (step.__wrapped__ if getattr(step, "hooked", False) else step)(self)

    @contextlib.contextmanager
    def _without_scaler(self) -> Iterator[None]:
        given = {
            key: vars(self).pop(key) for key in vars(self).keys() & {"grad_scale", "found_inf"}
        }
        try:
            yield
        finally:
            vars(self).update(given)

    def _make_state(self, group: Group, params: list[torch.Tensor]) -> None:
        keys = set(self._all_keys(group))
        scalars = [key for key in dict.fromkeys([*self._rule.scalar_states, "step"]) if key in keys]
        tensors = [key for key in self._rule.tensor_states if key in keys]
        for param in params if any(keys) else ():
            state = self.state[param]
            for key in [key for key in scalars + tensors if state.get(key, 0) is None]:
                del state[key]  # which is how PyTorch's SGD reads it
            initial = self._initial_state(group, state)
            for key in scalars:
                value = state[key] if key in state else float(initial.get(key, 0))
                state[key] = _state.scalar_state(value, param)
            for key in tensors:
                if key not in state:
                    value = float(initial.get(key, 0))
                    state[key] = _state.tensor_state(
                        value, param, self.state_dtype, self.master_weights
                    )
            if self.master_weights:
                _state.add_master(state, param)

    def _step_on(self, device: torch.device, grads: Gradients, *inputs: Any) -> _core.Stepper:
        """Steps one device's parameters. The others leave gaps."""
        rows = []
        for group in self.param_groups:
            keys = self._all_keys(group)
            for param in group["params"]:
                row: list[Any] = [None] * (2 + len(keys))
                if param in grads and param.device == device:
                    grad = local(grads[param]).resolve_conj().resolve_neg()
                    row = [param, grad, *map(self.state.get(param, {}).get, keys)]
                rows.append([as_real(local(x)) if isinstance(x, torch.Tensor) else x for x in row])
        self._steppers = self._steppers or {}
        if device not in self._steppers:
            self._steppers[device] = _core.Stepper(self._rule)
        sizes = [len(group["params"]) for group in self.param_groups]
        tensors = _core.Lists(list(zip(*rows, strict=True)), sizes)
        self._run(self._steppers[device], tensors, *inputs, shards=self._shards_on(device))
        return self._steppers[device]

    def _shards_on(self, device: torch.device) -> Shards | None:
        params = self._parameters()
        layout = Shards.layout_of(params)
        if not any(layout):
            return None
        self._shards = self._shards or {}
        if device not in self._shards or self._shards[device].layout != layout:
            self._shards[device] = Shards(params, device)
        return self._shards[device]


def _on(device: torch.device, value: torch.Tensor | float | None) -> torch.Tensor | None:
    return None if value is None else torch.as_tensor(value, device=device)
