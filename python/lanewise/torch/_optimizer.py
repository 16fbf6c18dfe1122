"""The step that every fused optimizer shares."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from lanewise import _core
from lanewise._interop import is_sharded
from lanewise.torch import _checkpoint, _coded, _fork, _remainders, _state, _wrappers
from lanewise.torch._clip import norm_of
from lanewise.torch._fallback import step_with_pytorch
from lanewise.torch._options import Group, OptimizerWithOptions
from lanewise.torch._sharding import Shards, local, placed_like
from lanewise.torch._support import as_real, why_unsupported

Gradients = dict[torch.Tensor, torch.Tensor]


def number(value: float | torch.Tensor) -> float | torch.Tensor:
    """A hyperparameter as a kernel takes it. One on a GPU stays there, for the kernel to read."""
    if type(value) is float:  # asking whether it is a tensor takes several times as long
        return value
    return value if isinstance(value, torch.Tensor) and not value.is_cpu else float(value)


class Outcome(NamedTuple):
    """What a step reports, in the order in which a stepper takes it."""

    grad_norm: torch.Tensor
    step_skipped: torch.Tensor
    skipped_steps: torch.Tensor


class FusedOptimizer(OptimizerWithOptions):
    """Runs a rule as the fused step. It comes before PyTorch's own class among the bases."""

    #: The rule's state that a checkpoint may lack.
    _optional_state: ClassVar[tuple[str, ...]] = ()
    #: Set for one step by a scaler: the loss scale, and a flag that skips the step.
    grad_scale: torch.Tensor | None  # no default: PyTorch's scaler multiplies by what it finds
    found_inf: torch.Tensor | float | None = None
    #: Whether any parameter had a gradient in the last step.
    had_gradients = False
    #: Applies a clip that Accelerate's wrapper has put off, and has not given to this step.
    _late_clip: Callable[[], None] | None = None

    #: Set for one step by a Joint: more arguments for the stepper.
    _from_joint: Mapping[str, Any] = {}

    # Made when first needed, so that a copy or an unpickled optimizer makes its own.
    _plain_stepper: _core.Stepper | None = None
    _steppers: dict[torch.device, _core.Stepper] | None = None
    _outcome: Outcome | None = None
    _shards: dict[torch.device, Shards] | None = None
    #: The last `step` that was found to be bare.
    _bare_step: Any = None
    #: State that took its first value from an option, in a step that was then skipped.
    _unstepped: Sequence[_state.Made] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _wrappers.is_wrapper(cls):  # what it inherits from us would hide its __getattr__
            for_checkpoints = "_unstepped", "_wide_copies", "load_state_dict"
            _wrappers.forward(cls, [*cls._forwarded(), *for_checkpoints])

    @classmethod
    def _forwarded(cls) -> list[str]:
        """The attributes that a wrapper must not have of its own."""
        return [*cls._options, *Outcome._fields, "grad_scale", "found_inf", "had_gradients"]

    def _hyperparameters(self, group: Group) -> list[Any]:
        """The rule's scalars after its state."""
        raise NotImplementedError

    def _read_group(self, group: Group) -> None:
        """Reads all that a step would, so that a checkpoint which lacks any of it is refused."""
        self._hyperparameters(group)

    def _on_new_state_bits(self) -> None:
        self._plain_stepper = None  # the state has to change its form

    def _is_watched(self) -> bool:
        """Whether a call of `step` would run other code before the update."""
        if self._optimizer_step_pre_hooks or _global_optimizer_pre_hooks:
            return True
        step = getattr(self.step, "__func__", self.step)
        if step is not self._bare_step and _wrappers.is_bare(step):
            self._bare_step = step
        return step is not self._bare_step

    @property
    def _scale(self) -> torch.Tensor | None:
        return getattr(self, "grad_scale", None)

    @functools.cached_property
    def _stepping(self) -> threading.Lock:
        """A launch lets other threads run, and they must not bind its plan again meanwhile."""
        return _fork.step_lock(self)

    @functools.cached_property
    def _wide_copies(self) -> _remainders.WideCopies:
        return _remainders.WideCopies()

    @property
    def grad_norm(self) -> torch.Tensor:
        """The last step's gradient norm, unscaled and before clipping. It changes in place.

        It is measured only with `max_grad_norm` or a scaler, and is NaN until then.
        """
        return (self._outcome or self._place_outcome(self._parameters())).grad_norm

    @property
    def step_skipped(self) -> torch.Tensor:
        """1 if the last step was skipped, and otherwise 0. It changes in place."""
        return (self._outcome or self._place_outcome(self._parameters())).step_skipped

    @property
    def skipped_steps(self) -> torch.Tensor:
        """How many steps this object has skipped. It changes in place."""
        return (self._outcome or self._place_outcome(self._parameters())).skipped_steps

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
        if self.master_weights:
            _state.drop_stale_masters(self._layout(), self._parameters(), self.state)
        saved = super().state_dict()
        if self._unstepped:
            saved["state"] = _state.without(saved["state"], self._unstepped)
        if self.master_weights:
            saved["state"] = self._wide_copies.put_in(saved["state"])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As PyTorch's, but state is never narrowed, and state that does not fit is refused."""
        with _checkpoint.exact_state(self):
            super().load_state_dict(state_dict)
        self._unstepped = ()

    def __getstate__(self) -> dict[str, Any]:
        self._wide_copies.take_writes()
        kept = (*self._options, "_step_supports_amp_scaling", "_unstepped")
        return super().__getstate__() | {k: v for k, v in vars(self).items() if k in kept}

    def _place_outcome(self, params: list[torch.Tensor]) -> Outcome:
        device = params[0].device if params else torch.device("cpu")
        is_wide = any(p.dtype in (torch.float64, torch.complex128) for p in params)
        dtype = torch.float64 if is_wide else torch.float32
        known = self._outcome
        if known is None or (known.grad_norm.device, known.grad_norm.dtype) != (device, dtype):
            with torch.inference_mode(False):  # a logger may be the first to ask
                count = torch.zeros((), dtype=torch.int32, device=device)
                if known is not None and not known.skipped_steps.is_meta:
                    count.copy_(known.skipped_steps)
                known = self._outcome = Outcome(
                    torch.full((), math.nan, dtype=dtype, device=device),
                    torch.zeros((), dtype=torch.float32, device=device),
                    count,
                )
        return known

    def _report_skip(self, skip: torch.Tensor | bool) -> None:
        """For a decision that was not the fused step's own."""
        self.step_skipped.fill_(skip)
        self.skipped_steps.add_(skip)

    def _can_skip(self) -> bool:
        return not (self.max_grad_norm is None and self._scale is None and self.found_inf is None)

    def _hyperparameters_by_group(self) -> list[tuple[Any, ...]]:
        return list(zip(*map(self._hyperparameters, self.param_groups), strict=True))

    def _run_options(self, device: torch.device | None = None) -> Mapping[str, Any]:
        """A stepper's further arguments. Without a device, all the parameters are on one."""
        return self._from_joint

    def _why_unsupported(self, grads: Gradients) -> str | None:
        return why_unsupported([*grads, *grads.values()])

    def _run_pytorchs(self, step: Callable[[Any], Any]) -> None:
        step(self)

    def _step(self) -> None:
        if self._late_clip is not None:
            self._late_clip()
        with self._stepping:
            if not self._step_plain():
                self._step_in_general()

    def _step_plain(self) -> bool:
        """The steady step: plain real tensors on one device, whose state exists."""
        layout, stepper = self._layout(), self._plain_stepper
        if stepper is None:
            return False
        lists = []
        for group in self.param_groups:
            if group.get("differentiable"):
                return False
            lists.append((group["params"], layout.keys(group)))
        tensors = _core.Walk(lists, self.state, layout.stand_ins)
        outcome = self._outcome or ()
        inputs: tuple[Any, ...] = self.max_grad_norm, self._scale, self.found_inf, *outcome
        more = self._run_options()
        try:
            stepper.run(
                tensors, self._hyperparameters_by_group(), layout.precision, *inputs, **more
            )
        except (TypeError, ValueError):  # nothing was written; if it is a fault, it is raised again
            return False
        self.had_gradients = True
        return True

    def _step_in_general(self) -> None:
        self._plain_stepper = None
        grads = {
            p: placed_like(grad, p) for p in self._parameters() if (grad := p.grad) is not None
        }
        params = list(grads)
        outcome = self._place_outcome(params or self._parameters())
        if not params:
            self.had_gradients = False
            outcome.grad_norm.zero_()
            outcome.step_skipped.zero_()
            return
        reason = self._why_unsupported(grads)
        if any(group.get("differentiable") for group in self.param_groups):
            reason = "the step is to be differentiable"
        self._renew_state()
        if reason is not None:
            step_with_pytorch(self, super().step.__func__, reason)  # type: ignore[attr-defined]
            return

        self._refuse_repeats(grads)
        self._check_state_bits()
        parts = _split_by_device(grads)
        self._wide_copies.take_writes()
        with self._making_state(grads):
            if len(parts) > 1:
                self._step_across(parts, grads)
            else:
                self._step_on_one(grads, outcome)
        if not _is_capturing(outcome.step_skipped.device):  # a graph would outlive the copies
            self._wide_copies.refresh()
        self.had_gradients = True
        is_plain = not any(param.is_complex() or is_sharded(param) for param in params)
        is_plain &= self.state_bits is None or not any(map(_coded.is_out_of_order, params))
        if is_plain and len(parts) == 1 and not self._unstepped:
            self._plain_stepper = self._stepper_on(params[0].device)
        torch.autograd.graph.increment_version(list(filter(is_sharded, params)))

    def _renew_state(self) -> None:
        """Drops state that was made too early, so that this step makes it afresh."""
        if self._unstepped and not _is_capturing(self.step_skipped.device):
            _state.unmake(self.state, self._unstepped)
        self._unstepped = ()

    @contextlib.contextmanager
    def _making_state(self, grads: Gradients) -> Iterator[None]:
        """Makes the state that is missing, for a step that may yet be refused or skipped."""
        made: list[_state.Made] = []
        with _state.restored_on_error(self.state, grads):
            for group in self.param_groups:
                self._make_state(group, [p for p in group["params"] if p in grads], made)
            yield
        # An option may have changed by the first step that counts. Only the device knows whether
        # this one did, so this is the one place where a step waits for it.
        from_options = {each.name for each in self._layout().lists if isinstance(each.first, str)}
        if self._can_skip() and any(key in from_options for _, _, key in made):
            skipped = self.step_skipped
            if not _is_capturing(skipped.device) and skipped.item():
                self._unstepped = made

    def _make_state(
        self, group: Group, params: list[torch.Tensor], made: list[_state.Made]
    ) -> None:
        _state.make(self._layout(), self.defaults | group, params, self.state, made)

    def _refuse_repeats(self, grads: Gradients) -> None:
        first: dict[torch.Tensor, int] = {}
        for place, param in enumerate(self._parameters()):
            if first.setdefault(param, place) != place and param in grads:
                raise ValueError(
                    f"{type(self).__name__}: params[{place}] is params[{first[param]}] again; "
                    "list a tied weight once, as model.parameters() does"
                )

    def _step_on_one(self, grads: Gradients, outcome: Outcome) -> None:
        step, device = self._prepare(grads), outcome.step_skipped.device
        scale, found_inf = _on(device, self._scale), _on(device, self.found_inf)
        only_flag = found_inf is not None and scale is None and self.max_grad_norm is None
        if only_flag and any(map(is_sharded, grads)):
            # A step that counts its skips would check the gradients again, at a collective's cost.
            step(found_inf=found_inf, skipped=outcome.step_skipped)
            outcome.skipped_steps.add_(outcome.step_skipped != 0)
        else:
            step(self.max_grad_norm, scale, found_inf, *outcome)

    def _settle(self, norm: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
        """One decision for several steps, from the norm of all their gradients.

        Gives the unscaled norm, the scale to divide by, and the skip. The clip rides in the scale.
        """
        scale, found_inf = _on(norm.device, self._scale), _on(norm.device, self.found_inf)
        norm = norm if scale is None else norm / scale.reshape(())
        skip = ~norm.isfinite()
        if found_inf is not None:
            skip |= found_inf.reshape(()) != 0
        if self.max_grad_norm is not None:
            if getattr(self.max_grad_norm, "is_cpu", True):  # reading a GPU's would wait for it
                self._check_limit(self.max_grad_norm)
            factor = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            scale = factor.reciprocal() if scale is None else scale / factor
        return norm, scale, skip

    def _step_across(self, parts: list[Gradients], grads: Gradients) -> None:
        """The devices share one norm and one decision."""
        norm, scale, skip = self.grad_norm, None, torch.zeros((), dtype=torch.bool)
        if self._can_skip():
            norm, scale, skip = self._settle(norm_of(grads.values()).to(norm.device))
        steps = []
        for part in parts:
            device = next(iter(part)).device
            inputs = {"scale": _on(device, scale), "found_inf": skip.to(device)}
            steps.append(functools.partial(self._prepare(part), **inputs))
        for only_checks in True, False:  # no device writes before all have passed the checks
            for step in steps:
                step(only_checks=only_checks)
        self.grad_norm.copy_(norm)
        self._report_skip(skip)

    def _prepare(self, grads: Gradients) -> Callable[..., None]:
        """A step of these parameters, all on one device. It takes a stepper's other arguments."""
        layout, device, rows = self._layout(), next(iter(grads)).device, []
        for group in self.param_groups:
            keys = layout.keys(group)
            for param in group["params"]:
                row: list[Any] = [None] * (2 + len(keys))  # the other parameters leave gaps
                if param in grads:
                    grad = local(grads[param]).resolve_conj().resolve_neg()
                    row = [param, grad, *map(self.state.get(param, {}).get, keys)]
                rows.append([as_real(local(x)) if isinstance(x, torch.Tensor) else x for x in row])
        sizes = [len(group["params"]) for group in self.param_groups]
        copy_back = _coded.put_in_order(type(self).__name__, rows if self.state_bits else [])
        run = functools.partial(
            self._stepper_on(device).run,
            _core.Lists(list(zip(*rows, strict=True)), sizes),
            self._hyperparameters_by_group(),
            layout.precision,
            shards=self._shards_on(device),
            **self._run_options(device),
        )

        def step(*args: Any, **kwargs: Any) -> None:
            run(*args, **kwargs)
            copy_back()

        return step

    def _stepper_on(self, device: torch.device) -> _core.Stepper:
        self._steppers = self._steppers or {}
        if device not in self._steppers:
            self._steppers[device] = _core.Stepper(self._rule)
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


def _split_by_device(grads: Gradients) -> list[Gradients]:
    devices = {param.device: None for param in grads}
    if len(devices) == 1:
        return [grads]
    return [{p: grad for p, grad in grads.items() if p.device == device} for device in devices]


def _is_capturing(device: torch.device) -> bool:
    """A CUDA graph cannot wait for the device, and would make its state again at every replay."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
