"""The next-token loss of a Transformers model, from its logits or from its head's argument."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

import lanewise as lw
from lanewise.torch._fuse import guards, stand_ins
from lanewise.torch._fuse.logits import Logits, real
from lanewise.torch._fuse.patch import Patch
from lanewise.torch._fuse.recording import Recording, Unrecognized, isolated
from lanewise.torch._loss import linear_cross_entropy
from lanewise.torch._support import why_unsupported

_CLASSES = 8


def _loss(
    cross_entropy: Callable[..., Any],
    labels: torch.Tensor,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: torch.Tensor | None = None,
    **_: Any,
) -> Any:
    """The labels move, and the last is ignored, so that the logits need no copy."""
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = cross_entropy(shift_labels, ignore_index=ignore_index, reduction=reduction)
    if isinstance(num_items_in_batch, torch.Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _pytorchs(logits: torch.Tensor, target: torch.Tensor, **options: Any) -> Any:
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), target.reshape(-1), **options)


def _of_logits(logits: torch.Tensor, target: torch.Tensor, **options: Any) -> Any:
    return lw.cross_entropy(logits, target.to(logits.device).reshape(logits.shape[:-1]), **options)


def _of_head(logits: Logits, target: torch.Tensor, **options: Any) -> Any:
    target = target.to(logits.device).reshape(logits.shape[:-1])
    scale = logits.scale * (logits.cap or 1)

    def loss(head: Any, hidden: torch.Tensor) -> Any:
        weight, bias = head.weight, head.bias
        if type(weight) not in guards.PLAIN:  # quantized, say, which only the head's call shows
            z = type(head).forward(head, hidden).float() * logits.scale
            return _pytorchs(z if logits.cap is None else z.tanh() * logits.cap, target, **options)
        if not math.isclose(scale, 1):
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        return linear_cross_entropy(
            hidden, weight, target, bias=bias, softcap=logits.cap, **options
        )

    return logits.call(lanewise_loss=loss)


class Head(Patch):
    """Takes the loss inside the head's own call, around which FSDP2 gathers the weight."""

    is_compiled = True

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "lanewise_loss" in kwargs:
            return kwargs["lanewise_loss"](module, *args)
        return type(module).forward(module, *args, **kwargs)


def _kind(name: str, value: Any) -> Any:
    """As much of an argument as a recording depends on. Counts change with every batch."""
    if isinstance(value, torch.Tensor):
        return "tensor"
    if type(value) is int and name.startswith(("num_items", "max_length")):
        return "count"
    return value if type(value) in (int, float, bool, str, type(None)) else type(value).__name__


def is_supported(x: Any) -> bool:
    if torch.compiler.is_compiling():
        return type(x) is torch.Tensor and x.dtype in guards.FLOATS and (x.is_cpu or x.is_cuda)
    return guards.is_plain(x) and x.dtype in guards.FLOATS and why_unsupported([x]) is None


class Loss:
    """Takes the place of a model's `loss_function`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._known: dict[Any, bool] = {}
        # torch.compile can record nothing, so it finds Trainer's arguments known.
        for options in {}, {"num_items_in_batch": torch.tensor(5)}, {"num_items_in_batch": 5}:
            self._recognize(options)
            self._known[self._key(options)] = True

    @staticmethod
    def _key(options: dict[str, Any]) -> Any:
        return tuple((name, _kind(name, value)) for name, value in options.items())

    def _recognize(self, given: dict[str, Any]) -> None:
        with isolated(), torch.autocast("cpu", enabled=False):
            logits = stand_ins.tensor("logits", (2, 3, _CLASSES))
            labels = torch.arange(6, device="cpu").view(2, 3)
            ours = {
                "shift_labels": labels.flip(1),
                "num_items_in_batch": torch.ones((), device="cpu"),
            }
            tensors = {k: v for k, v in ours.items() if isinstance(given.get(k), torch.Tensor)}
            options: dict[str, Any] = given | tensors

            def theirs() -> Any:
                return self.function(logits, labels, _CLASSES, **options)

            def form(cross_entropy: Callable[..., Any]) -> Any:
                return _loss(functools.partial(cross_entropy, logits), labels, **options)

            def record(function: Callable[[], Any]) -> Any:
                with Recording({"logits": logits, "labels": labels} | tensors) as recording:
                    return recording.results(function())

            if record(theirs) != record(lambda: form(_pytorchs)):
                raise Unrecognized("its loss_function is not the plain next-token loss")
            stand_ins.confirm(theirs, lambda: form(_of_logits), [logits])

    def _knows(self, options: dict[str, Any]) -> bool:
        key = self._key(options)
        if key not in self._known and not torch.compiler.is_compiling() and len(self._known) < 64:
            try:
                self._recognize(options)
                self._known[key] = True
            except Unrecognized:
                self._known[key] = False
        return self._known.get(key, False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(("logits", "labels", "vocab_size"), args, strict=False)) | kwargs
        logits, labels = options.pop("logits", None), options.pop("labels", None)
        classes = options.pop("vocab_size", None)
        target = labels if options.get("shift_labels") is None else options["shift_labels"]
        is_pending = isinstance(logits, Logits) and logits.is_pending
        if isinstance(logits, Logits) and not is_pending:
            logits = logits.tensor()
        if (
            len(args) <= 3
            and (is_pending or is_supported(logits))
            and type(target) is torch.Tensor
            and target.dtype == torch.int64
            and logits.shape[-1] == classes
            and 0 < target.numel() == math.prod(logits.shape[:-1])
            and self._knows(options)
        ):
            cross_entropy = functools.partial(_of_head if is_pending else _of_logits, logits)
            return _loss(cross_entropy, labels, **options)
        return self.function(*real(args), **real(kwargs))
