"""Several optimizers as one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import torch

from lanewise import _core
from lanewise.torch._clip import norm_of
from lanewise.torch._optimizer import FusedOptimizer, _on
from lanewise.torch._options import Group
from lanewise.torch._sharding import placed_like

Checkpoint = dict[str, Any]


class _Raised(Exception):
    """Carries one optimizer's error through another's step, which would retry on a ValueError."""


class _States(MutableMapping[torch.Tensor, Any]):
    """The state of several optimizers, as one's."""

    def __init__(self, optimizers: Sequence[FusedOptimizer]) -> None:
        self._optimizers = optimizers

    def _holding(self, param: torch.Tensor) -> dict[torch.Tensor, Any]:
        for each in self._optimizers:
            if param in each.state:
                return each.state
        for each in self._optimizers:
            if any(param is own for own in each._parameters()):
                return each.state
        raise KeyError(param)

    def __contains__(self, param: object) -> bool:
        return any(param in each.state for each in self._optimizers)

    def get(self, param: torch.Tensor, default: Any = None) -> Any:
        return next((x.state[param] for x in self._optimizers if param in x.state), default)

    def __getitem__(self, param: torch.Tensor) -> Any:
        return self._holding(param)[param]

    def __setitem__(self, param: torch.Tensor, state: Any) -> None:
        self._holding(param)[param] = state

    def __delitem__(self, param: torch.Tensor) -> None:
        del self._holding(param)[param]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (param for each in self._optimizers for param in each.state)

    def __len__(self) -> int:
        return sum(len(each.state) for each in self._optimizers)


class Joint(FusedOptimizer):
    """Steps several optimizers with one gradient norm, one skip and one checkpoint."""

    optimizers: tuple[FusedOptimizer, ...]

    def __init__(
        self, optimizers: Iterable[FusedOptimizer], max_grad_norm: float | None = None
    ) -> None:
        self.optimizers = tuple(optimizers)
        if not self.optimizers:
            raise ValueError("Joint: optimizers is empty")
        self._check_limit(max_grad_norm)
        self.max_grad_norm = max_grad_norm
        for k, each in enumerate(self.optimizers):
            if not isinstance(each, FusedOptimizer) or isinstance(each, Joint):
                raise TypeError(
                    f"Joint: optimizers[{k}] is a {type(each).__module__}.{type(each).__name__}, "
                    "but must be one of lanewise.torch, and no Joint"
                )
        self._refuse_sharing()
        self._refuse_own_limits()
        # A scheduler looks here for what it may set in every group.
        leading, *others = (each.defaults for each in self.optimizers)
        shared = {key: x for key, x in leading.items() if all(key in other for other in others)}
        self.__setstate__({"defaults": shared})  # PyTorch's constructor would want the groups

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        """The optimizers' own groups, in order."""
        return [group for each in self.optimizers for group in each.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        for each, own in zip(self.optimizers, self._deal("param_groups", groups), strict=True):
            each.param_groups = own

    @property
    def state(self) -> _States:  # type: ignore[override]
        return _States(self.optimizers)

    def add_param_group(self, param_group: Group) -> None:
        raise TypeError("Joint: has no groups of its own; add it to one of its optimizers")

    def state_dict(self) -> Checkpoint:
        """In the form of one optimizer's, whose groups are those of all."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        joined: Checkpoint = {"state": {}, "param_groups": []}
        for each in self.optimizers:
            first, own = sum(len(g["params"]) for g in joined["param_groups"]), each.state_dict()
            joined["state"] |= {first + k: state for k, state in own["state"].items()}
            for group in own["param_groups"]:
                places = [first + k for k in group["params"]]
                joined["param_groups"].append(group | {"params": places})
        for change in self._optimizer_state_dict_post_hooks.values():
            joined = change(self, joined) or joined
        return joined

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        """If one optimizer refuses its part, all keep their state."""
        state_dict = dict(state_dict)
        for change in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = change(self, state_dict) or state_dict
        parts = self._deal("load_state_dict: param_groups", state_dict["param_groups"])
        with contextlib.ExitStack() as undo:
            for each, groups in zip(self.optimizers, parts, strict=True):
                names = {name for group in groups for name in group["params"]}
                state = {name: x for name, x in state_dict["state"].items() if name in names}
                undo.callback(vars(each).update, dict(vars(each)))
                each.load_state_dict({"state": state, "param_groups": groups})
            undo.pop_all()
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("optimizers", "defaults", "max_grad_norm")}

    def _deal(self, name: str, groups: list[Group]) -> list[list[Group]]:
        """Gives each optimizer as many of these as it has."""
        if len(groups) != len(self.param_groups):
            raise ValueError(
                f"Joint: {name} has {len(groups)} groups, "
                f"but the optimizers have {len(self.param_groups)}"
            )
        left = iter(groups)
        return [[next(left) for _ in each.param_groups] for each in self.optimizers]

    def _refuse_sharing(self) -> None:
        owners: dict[torch.Tensor, int] = {}
        for k, each in enumerate(self.optimizers):
            for param in each._parameters():
                if (first := owners.setdefault(param, k)) != k:
                    raise ValueError(
                        f"Joint: optimizers[{k}] shares a parameter with optimizers[{first}]"
                    )

    def _refuse_own_limits(self) -> None:
        for k, each in enumerate(self.optimizers):
            if each.max_grad_norm is not None:
                raise ValueError(f"Joint: optimizers[{k}] has max_grad_norm; pass it to the Joint")

    def _is_watched(self) -> bool:
        return super()._is_watched() or any(each._is_watched() for each in self.optimizers)

    def _step(self) -> None:
        if self._late_clip is not None:
            self._late_clip()
        self._refuse_own_limits()
        with self._stepping:
            pairs = [(p, grad) for p in self._parameters() if (grad := p.grad) is not None]
            if len(grads := dict(pairs)) < len(pairs):  # a group may have been added since
                self._refuse_sharing()
            self.had_gradients = bool(grads)
            norm = self._measure(grads) if grads and self._can_skip() else None
            if norm is None:
                self._step_each(self.optimizers, None, None)
                self.step_skipped.zero_()
                if not grads:
                    self.grad_norm.zero_()
                return
            norm, scale, skip = self._settle(norm)
            self._step_each(self.optimizers, scale, skip)
            outcome = self._place_outcome([norm])
            outcome.grad_norm.copy_(norm)
            self._report_skip(skip)

    @torch.no_grad()
    def _measure(self, grads: dict[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        if all(each._plain_stepper is not None for each in self.optimizers):
            with contextlib.suppress(TypeError, ValueError):  # not all are plain after all
                norm: torch.Tensor = _core.norm(list(grads.values()))
                return norm
        return norm_of(placed_like(grad, param) for param, grad in grads.items())

    def _step_each(
        self,
        optimizers: Sequence[FusedOptimizer],
        scale: torch.Tensor | None,
        skip: torch.Tensor | None,
    ) -> None:
        """Each step pauses after its checks for those that remain, so a refusal writes nothing."""
        if not optimizers:
            return
        optimizer, remaining = optimizers[-1], list(optimizers[:-1])

        def step_remaining() -> None:
            try:
                self._step_each(remaining, scale, skip)
            except Exception as error:
                raise _Raised(error) from None
            remaining.clear()

        device = optimizer.step_skipped.device
        lent = {"grad_scale": _on(device, scale), "found_inf": _on(device, skip)}
        vars(optimizer).update(lent)
        optimizer._from_joint = {"is_checked": True, "before_update": step_remaining}
        try:
            optimizer.step()
        except _Raised as carried:
            raise carried.args[0] from carried.args[0].__cause__
        finally:
            for key in *lent, "_from_joint":
                delattr(optimizer, key)
        self._step_each(remaining, scale, skip)  # if it had no gradient, or PyTorch's code has run
