"""One recorded run of a module that takes one tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lanewise.torch._fuse import patch, stand_ins
from lanewise.torch._fuse.recording import Recording, Unrecognized, autocast_dtype

#: The fused forward, of a module and its argument.
Run = Callable[[Any, torch.Tensor], Any]


def is_opaque(child: nn.Module) -> bool:
    """Whether a fused parent still calls this child. It takes the others' work over."""
    return isinstance(child, nn.Dropout) or any(
        each._parameters or each._buffers for each in child.modules()
    )


def widths(child: Any) -> tuple[int, int] | None:
    """Of a linear layer's argument and result, with or without an adapter."""
    for names in ("in_features", "out_features"), ("nx", "nf"):
        if all(isinstance(getattr(child, name, None), int) for name in names):
            return getattr(child, names[0]), getattr(child, names[1])
    return None


class _Child:
    """Stands in for an opaque child: a linear map that differs with the name."""

    def __init__(self, trial: Trial, name: str, child: nn.Module) -> None:
        self._trial, self._name, self._child = trial, name, child

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)

    def __call__(self, x: torch.Tensor) -> Any:
        if self._trial.is_recording:
            return self._trial.recording.call(self._name, self._map, x)
        return self._map(x)

    def _map(self, x: torch.Tensor) -> torch.Tensor:
        def weights(width: int) -> torch.Tensor:
            return stand_ins.tensor(self._name, [width], x.dtype, x.device)

        if (shape := widths(self._child)) is None:
            return x * weights(x.shape[-1])
        mixed = (x * weights(x.shape[-1])).mean(-1, keepdim=True) * weights(shape[1])
        return mixed.to(autocast_dtype(x.device) or x.dtype)


class Trial:
    def __init__(self, module: nn.Module, x: torch.Tensor, dtype: torch.dtype | None) -> None:
        """`x` is a stand-in. The parameters' stand-ins have `dtype`, or else their own."""
        self.x = x
        self.parameters = {
            name: stand_ins.tensor(name, each.shape, dtype or each.dtype, x.device)
            for name, each in module._parameters.items()
            if each is not None
        }
        self._copies: list[nn.Module] = []
        self.module = self._copy(module)
        self.module._parameters.update(self.parameters)
        before = list(map(stand_ins.fingerprint, self._copies))
        self.recording = Recording({"input": x} | {f".{k}": v for k, v in self.parameters.items()})
        self.is_recording = True
        with self.recording:
            self.result = self.module.forward(x)
        self.is_recording = False
        (self.term,) = self.recording.results(self.result)
        if before != list(map(stand_ins.fingerprint, self._copies)):
            raise Unrecognized("it changes its own attributes")

    def described(self, x: torch.Tensor | None) -> Any:
        """An input for `term_of`."""
        return None if x is None else (self.recording.term(x), x.shape)

    def confirm(self, run: Run) -> None:
        stand_ins.confirm(
            lambda: self.module.forward(self.x),
            lambda: run(self.module, self.x),
            [self.x, *self.parameters.values()],
        )

    def _copy(self, module: nn.Module) -> Any:
        twin = stand_ins.trial_copy(module)
        self._copies.append(twin)
        for name, child in module._modules.items():
            if child is None:
                continue
            if is_opaque(child):
                twin._modules[name] = _Child(self, name, child)
            elif any(stand_ins.hook_tables(child)) or patch.has_foreign_forward(child):
                raise Unrecognized(f"its {name} is hooked or wrapped")
            else:
                twin._modules[name] = self._copy(child)
        return twin
