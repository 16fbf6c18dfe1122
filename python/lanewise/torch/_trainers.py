"""The fused step for Hugging Face's Trainer and Accelerate."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lanewise import _versions
from lanewise.torch._optimizer import FusedOptimizer

Target = TypeVar("Target")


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


def _replace_default_optimizer(trainer: Any, options: dict[str, Any]) -> None:
    vars(trainer).pop("get_optimizer_cls_and_kwargs", None)  # that of an earlier call
    default = trainer.get_optimizer_cls_and_kwargs

    def choose(*args: Any, **kwargs: Any) -> tuple[type, dict[str, Any]]:
        theirs, keywords = default(*args, **kwargs)
        ours = getattr(sys.modules["lanewise.torch"], theirs.__name__, None)
        if ours is None or theirs is not getattr(torch.optim, theirs.__name__, None):
            raise ValueError(
                f"fuse_step: optim is {trainer.args.optim.value!r}, which lanewise does not have"
            )
        return ours, keywords | options

    choose(trainer.args, trainer.model)  # refuses now, and not when training starts
    trainer.get_optimizer_cls_and_kwargs = choose
