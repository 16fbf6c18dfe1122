"""A forked child has none of its parent's other threads, so a step of theirs never ends there."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


def step_lock(optimizer: Any) -> threading.Lock:
    """An optimizer's `_stepping`, which a child does not inherit in the locked state."""
    lock: threading.Lock = vars(optimizer).setdefault("_stepping", threading.Lock())
    _optimizers.add(optimizer)
    return lock


def _abandon_steps() -> None:
    for optimizer in _optimizers:
        if optimizer._stepping.locked():  # and its plans may be half filled
            optimizer._stepping = threading.Lock()
            optimizer._plain_stepper = optimizer._steppers = None


os.register_at_fork(after_in_child=_abandon_steps)
