"""What other libraries put around an optimizer: objects that stand for it, and layers on `step`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

# The modules whose layers on `step` only note that it was called.
_OURS = "lanewise.torch._optimizer"
_SCHEDULERS = "torch.optim.lr_scheduler"
_ACCELERATE = "accelerate.optimizer"


def is_wrapper(cls: type) -> bool:
    """Lightning and Fabric make a subclass of ours for an object that only holds an optimizer."""
    return hasattr(cls, "__getattr__") and isinstance(getattr(cls, "optimizer", None), property)


def forward(wrapper: type, names: Iterable[str]) -> None:
    """Makes these attributes of a wrapper those of its `optimizer`, to read, set and delete."""

    def forwarded(name: str) -> property:
        return property(
            lambda self: getattr(self.optimizer, name),
            lambda self, value: setattr(self.optimizer, name, value),
            lambda self: delattr(self.optimizer, name),
        )

    for name in names:
        setattr(wrapper, name, forwarded(name))


def is_bare(step: Any) -> bool:
    """Whether calling this runs our step, and nothing before it that could look at a gradient.

    A layer is known by its globals, since functools.wraps copies its name and its marks.
    """
    step = getattr(step, "__func__", step)
    module = getattr(step, "__globals__", {}).get("__name__")
    if module == _ACCELERATE:
        cells = dict(zip(step.__code__.co_freevars, step.__closure__ or (), strict=True))
        return "method" in cells and is_bare(cells["method"].cell_contents)
    if module in (_OURS, _SCHEDULERS) and hasattr(step, "__wrapped__"):
        return is_bare(step.__wrapped__)
    return bool(module == _OURS)
