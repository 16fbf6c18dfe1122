"""The optimizers that treat a parameter as a matrix. Their formulas are in the core."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim._muon import _adjust_lr

from lanewise import _core
from lanewise._interop import is_sharded
from lanewise.torch._optimizer import FusedOptimizer, Gradients, number
from lanewise.torch._options import Group
from lanewise.torch._sharding import split_like, whole
from lanewise.torch._signature import parameters_of
from lanewise.torch._state import Made

#: A batch of products takes at most so many elements, which bounds their temporaries.
_LARGEST_BATCH = 1 << 28


class _OfMatrices(FusedOptimizer):
    def _why_unsupported(self, grads: Gradients) -> str | None:
        if any(param.is_complex() for param in grads):
            raise RuntimeError(f"{type(self).__name__} does not support complex parameters")
        if any(map(is_sharded, grads)):
            return "a parameter is sharded"
        return super()._why_unsupported(grads)

    @torch.no_grad()
    def _run_pytorchs(self, step: Callable[[Any], Any]) -> None:
        """On one gathered parameter at a time, since PyTorch's Adafactor fails on DTensors."""
        groups, states = self.param_groups, self.state
        # The others are small, and every rank keeps them whole.
        large = {x.name for x in self._layout().lists if not (x.is_scalar or x.is_factor)}
        try:
            for group in groups:
                for param in (p for p in group["params"] if p.grad is not None):
                    gathered = whole(param).detach()
                    gathered.grad = whole(param.grad)
                    state = {
                        key: x if key == "step" else whole(x).to(param.dtype)
                        for key, x in states.get(param, {}).items()
                    }
                    self.param_groups = [group | {"params": [gathered]}]
                    self.state = defaultdict(dict, {gathered: state})
                    step(self)
                    param.copy_(split_like(gathered, param))
                    for key, x in state.items():
                        states[param][key] = split_like(x, param) if key in large else x
        finally:
            self.param_groups, self.state = groups, states


class Adafactor(_OfMatrices, torch.optim.Adafactor):
    """torch.optim.Adafactor as one fused step."""

    _rule = _core.adafactor_rule()

    def _hyperparameters(self, group: Group) -> list[Any]:
        eps1, eps2 = group["eps"]
        numbers = group["lr"], group["beta2_decay"], eps1, eps2, group["d"], group["weight_decay"]
        return [*(x if x is None else number(x) for x in numbers), bool(group["maximize"])]


def _orthogonalize(
    batch: torch.Tensor, coefficients: Sequence[float], steps: int, gain: float
) -> None:
    """Newton-Schulz iterations on matrices of norm 1, in place. The last multiplies by `gain`."""
    a, b, c = coefficients
    x, is_tall = batch, batch.shape[1] > batch.shape[2]
    for left in reversed(range(steps)):
        gram = x.mT @ x if is_tall else x @ x.mT  # the smaller of the two
        # On the CPU, baddbmm is wrong in bfloat16 if alpha is 0.
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c) if c else gram * b
        factors = (x, polynomial) if is_tall else (polynomial, x)
        alpha = 1 if left else gain
        out = None if left or x is batch else batch
        x = torch.baddbmm(x, *factors, beta=a * alpha, alpha=alpha, out=out)
    if steps == 1:
        batch.copy_(x)
    elif steps < 1:
        batch.mul_(gain)


class Muon(_OfMatrices, torch.optim.Muon):
    """torch.optim.Muon as one fused step, with PyTorch's products between its two passes."""

    _rule = _core.muon_rule()
    #: To the rule it is state, but it is lent for one step: a matrix of one of the `_batches`.
    _optional_state = ("update",)
    #: Matrices of one group, shape and device, with the arguments of `_orthogonalize`.
    _batches: list[tuple[torch.Tensor, Sequence[float], int, float]]

    def _hyperparameters(self, group: Group) -> list[Any]:
        numbers = [number(group[key]) for key in ("lr", "weight_decay", "momentum")]
        return [*numbers, bool(group["nesterov"]), number(group["eps"])]

    def _read_group(self, group: Group) -> None:
        super()._read_group(group)
        self._iteration_of(group)
        _adjust_lr(1.0, group["adjust_lr_fn"], torch.Size((1, 1)))

    def _step_plain(self) -> bool:
        if self._plain_stepper is None:
            return False
        with self._lending():
            for group in self.param_groups:
                self._lend_updates(group, [p for p in group["params"] if p.grad is not None])
            return super()._step_plain()

    def _step_in_general(self) -> None:
        with self._lending():
            super()._step_in_general()

    def _make_state(self, group: Group, params: list[torch.Tensor], made: list[Made]) -> None:
        self._lend_updates(group, params)
        super()._make_state(group, params, made)

    @contextlib.contextmanager
    def _lending(self) -> Iterator[None]:
        self._batches = []
        try:
            yield
        finally:
            del self._batches
            for param, state in list(self.state.items()):
                if state.pop("update", None) is not None and not state:
                    del self.state[param]

    def _lend_updates(self, group: Group, params: list[torch.Tensor]) -> None:
        coefficients, steps = self._iteration_of(group)
        alike = defaultdict(list)
        for param in params:
            if param.dim() != 2:
                place = next(k for k, each in enumerate(self._parameters()) if each is param)
                raise ValueError(
                    f"{type(self).__name__}: params[{place}] has shape {tuple(param.shape)}, "
                    "but must be a matrix"
                )
            alike[param.shape, param.device].append(param)
        for (shape, device), matrices in alike.items():
            states = [self.state[param] for param in matrices]
            gain = _adjust_lr(1.0, group["adjust_lr_fn"], shape) if shape.numel() else 1.0
            most = max(_LARGEST_BATCH // max(shape.numel(), 1), 1)
            for first in range(0, len(states), most):
                some = states[first : first + most]
                batch = torch.empty((len(some), *shape), dtype=torch.bfloat16, device=device)
                self._batches.append((batch, coefficients, steps, gain))
                for state, update in zip(some, batch.unbind(), strict=True):
                    state["update"] = update

    def _iteration_of(self, group: Group) -> tuple[list[float], int]:
        """Checked before the first pass, which writes the momentum."""
        name, coefficients, steps = type(self).__name__, group["ns_coefficients"], group["ns_steps"]
        if len(coefficients) != 3:
            raise ValueError(f"{name}: ns_coefficients is {coefficients}, but must be 3 numbers")
        if not hasattr(steps, "__index__") or steps >= 100:
            raise ValueError(f"{name}: ns_steps is {steps}, but must be an integer under 100")
        return [float(x) for x in coefficients], steps

    def _run_options(self, device: torch.device | None = None) -> Mapping[str, Any]:
        products = functools.partial(self._take_products, device)
        return {**super()._run_options(device), "before_finish": products}

    def _take_products(self, device: torch.device | None) -> None:
        for batch, *iteration in self._batches:
            if device in (None, batch.device):
                with torch.autocast(batch.device.type, enabled=False):
                    _orthogonalize(batch, *iteration)  # type: ignore[arg-type]


Adafactor._declare(parameters_of(torch.optim.Adafactor.__init__))
Muon._declare(parameters_of(torch.optim.Muon.__init__))
