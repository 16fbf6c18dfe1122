"""Logits that are not computed unless the model's forward needs more of them than a loss."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from lanewise.torch._fuse.recording import autocast_dtype


class HeadCall:
    """A call of the head that has been put off, but no further than the end of the forward."""

    def __init__(self, head: Any, hidden: torch.Tensor) -> None:
        self.head, self.hidden = head, hidden
        self.autocast = autocast_dtype(hidden.device)
        self.logits: torch.Tensor | None = None

    def __call__(self, **kwargs: Any) -> Any:
        device = self.hidden.device
        context: Any = contextlib.nullcontext()
        if self.autocast != autocast_dtype(device):
            context = torch.autocast(device.type, self.autocast, self.autocast is not None)
        with context:
            return self.head(self.hidden, **kwargs)


class Logits:
    """Follows scalings, one tanh and casts to float32. Anything else gets the real tensor."""

    def __init__(
        self,
        call: HeadCall,
        source: Logits | None = None,
        step: Callable[[Any], Any] | None = None,
    ) -> None:
        self.call, self._source, self._step = call, source, step
        self._tensor: torch.Tensor | None = None
        self._has_gradient = torch.is_grad_enabled()
        self.shape = torch.Size((*call.hidden.shape[:-1], call.head.out_features))
        self.device = call.hidden.device
        self.dtype: torch.dtype = source.dtype if source else call.autocast or call.hidden.dtype
        #: The logits are scale * product, or else cap * tanh(scale * product).
        self.scale: float = source.scale if source else 1.0
        self.cap: float | None = source.cap if source else None

    def __bool__(self) -> bool:
        return True

    @property
    def is_pending(self) -> bool:
        return self.call.logits is None

    def tensor(self) -> torch.Tensor:
        if self._tensor is None:
            if self._has_gradient and not torch.is_grad_enabled():
                # An autograd.Function that was handed this object would lose its gradient.
                raise RuntimeError(
                    "fuse: the model reads its logits without gradients, which it did not when it "
                    "was fused; pass keep_logits=True"
                )
            if self._source is None or self._step is None:
                self._tensor = self.call.logits = self.call()
            else:
                self._tensor = self._step(self._source.tensor())
        return self._tensor

    def _can_follow(self) -> bool:
        return self.is_pending and torch.is_grad_enabled() == self._has_gradient

    def _scaled(self, operation: Any, number: Any) -> Any:
        if type(number) not in (int, float) or not 0 < number < math.inf or not self._can_follow():
            return operation(self.tensor(), real(number))
        result = Logits(self.call, self, lambda x: operation(x, number))
        if self.cap is None:
            result.scale = operation(self.scale, number)
        else:
            result.cap = operation(self.cap, number)
        return result

    def __mul__(self, other: Any) -> Any:
        return self._scaled(operator.mul, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._scaled(operator.truediv, other)

    def tanh(self) -> Any:
        if self.cap is not None or not self._can_follow():
            return self.tensor().tanh()
        result = Logits(self.call, self, torch.tanh)
        result.cap = 1.0
        return result

    def float(self) -> Any:
        if not self._can_follow():
            return self.tensor().float()
        result = Logits(self.call, self, torch.Tensor.float)
        result.dtype = torch.float32
        return result

    def contiguous(self) -> Logits:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and not kwargs:
            return args[0].tanh()
        return func(*real(args), **real(kwargs or {}))


def real(values: Any) -> Any:
    return tree_map_only(Logits, Logits.tensor, values)


def _on_the_tensor(name: str) -> Any:
    return lambda self, *args: getattr(self.tensor(), name)(*real(args))


# Python looks operators up on the class, past __getattr__.
_OPERATORS = "add radd sub rsub rtruediv pow neg abs matmul lt le gt ge eq ne getitem setitem len"
for _name in _OPERATORS.split():
    setattr(Logits, f"__{_name}__", _on_the_tensor(f"__{_name}__"))
