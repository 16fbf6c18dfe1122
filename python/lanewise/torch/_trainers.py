"""The fused step for Hugging Face's Trainer and Accelerate."""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from lanewise import _versions
from lanewise.torch._optimizer import FusedOptimizer

Target = TypeVar("Target")

#: Trainer's choices with 8-bit state, which need other libraries: our class, and a choice of
#: PyTorch's that takes the same arguments.
_EIGHT_BITS = {
    "adamw_8bit": ("AdamW", "adamw_torch"),
    "adamw_bnb_8bit": ("AdamW", "adamw_torch"),
    "paged_adamw_8bit": ("AdamW", "adamw_torch"),
    "adamw_torch_8bit": ("AdamW", "adamw_torch"),
    "lion_8bit": ("Lion", "adamw_torch"),
    "paged_lion_8bit": ("Lion", "adamw_torch"),
    "rmsprop_bnb_8bit": ("RMSprop", "rmsprop"),
}


def fuse_step(target: Target, **options: Any) -> Target:
    """Moves a Trainer's or an Accelerator's unscaling and clipping into the optimizer's step.

    A Trainer without an optimizer gets lanewise's version of the one in its arguments, with
    `options` such as `state_dtype`. Returns `target`.
    """
    accelerate = sys.modules.get("accelerate")
    accelerator = getattr(target, "accelerator", target)
    if accelerate is None or not isinstance(accelerator, accelerate.Accelerator):
        raise TypeError(
            f"fuse_step: target is a {type(target).__name__}, but must be a Hugging Face Trainer "
            "or an Accelerator"
        )
    _check_versions(accelerator, is_trainer=accelerator is not target)
    from lanewise.torch import _accelerate

    _accelerate.check(accelerator)
    if accelerator is not target and not _check_own_optimizer(target):
        _replace_default_optimizer(target, options)
    elif options:
        raise TypeError(
            f"fuse_step: makes no optimizer here, so pass {', '.join(options)} to yours"
        )
    _accelerate.install(accelerator)
    if accelerator is not target:
        _log_skips(target)
    return target


def _check_versions(accelerator: Any, is_trainer: bool) -> None:
    _versions.require("fuse_step", "accelerate")
    if accelerator.distributed_type.value == "FSDP":
        _versions.require("fuse_step under FSDP", "accelerate", "1.6")
    if is_trainer and "transformers" in sys.modules:
        _versions.require("fuse_step", "transformers")


def _log_skips(trainer: Any) -> None:
    if getattr(trainer.log, "func", None) is not _log:
        trainer.log = functools.partial(_log, trainer, trainer.log)


def _log(
    trainer: Any, log: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Adds the count of skips to a line of training. Its loss has waited for the device already."""
    count = getattr(trainer.optimizer, "skipped_steps", None)
    if count is not None and "loss" in logs:
        logs["skipped_steps"] = count.item()
    return log(logs, *args, **kwargs)


def _check_own_optimizer(trainer: Any) -> bool:
    """Whether the user has given the Trainer an optimizer."""
    if trainer.optimizer is not None:
        own = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer))
    elif trainer.optimizer_cls_and_kwargs is not None:
        own = trainer.optimizer_cls_and_kwargs[0]
    else:
        return False
    if isinstance(own, type) and not issubclass(own, FusedOptimizer):
        raise TypeError(
            f"fuse_step: the Trainer's optimizer is a {own.__module__}.{own.__name__}, but must "
            "be one of lanewise.torch"
        )
    return True


def _refuse(args: Any) -> NoReturn:
    optim = getattr(args.optim, "value", args.optim)
    raise ValueError(f"fuse_step: optim is {optim!r}, which lanewise does not have")


def _with_eight_bits(args: Any, default: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
    if args.optim not in _EIGHT_BITS:
        _refuse(args)
    like = copy.copy(args)
    name, like.optim = _EIGHT_BITS[args.optim]
    keywords = default(like)[1] | {"state_bits": 8}
    if name == "Lion":
        del keywords["eps"]
    # torchao's option, with the words that Trainer takes for true.
    if re.search(r"(?i)bf16_stochastic_round *= *(y|t|on|1)", args.optim_args or ""):
        keywords["rounding"] = "stochastic"
    return getattr(sys.modules["lanewise.torch"], name), keywords


def _replace_default_optimizer(trainer: Any, options: dict[str, Any]) -> None:
    vars(trainer).pop("get_optimizer_cls_and_kwargs", None)  # that of an earlier call
    default = trainer.get_optimizer_cls_and_kwargs

    def choose(args: Any, *others: Any, **kwargs: Any) -> tuple[type, dict[str, Any]]:
        if "8bit" in args.optim:
            ours, keywords = _with_eight_bits(args, lambda like: default(like, *others, **kwargs))
            return ours, keywords | options
        theirs, keywords = default(args, *others, **kwargs)
        ours = getattr(sys.modules["lanewise.torch"], theirs.__name__, None)
        if ours is None or theirs is not getattr(torch.optim, theirs.__name__, None):
            _refuse(args)
        return ours, keywords | options

    choose(trainer.args, trainer.model)  # refuses now, and not when training starts
    trainer.get_optimizer_cls_and_kwargs = choose
