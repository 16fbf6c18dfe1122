"""A rule's declared state, read for one choice of the low-precision options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lanewise import _core

#: `state_dtype`, `rounding`, `seed` and `master_weights`.
Options = tuple[Any, str, int, bool]


class StateLayout:
    """The lists that a step takes after the gradients. What they are is decided in C++."""

    def __init__(self, rule: _core.Rule, options: Options) -> None:
        state_dtype, rounding, seed, master_weights = self.options = options
        self.precision = _core.Precision(state_dtype, rounding, seed % 2**64, master_weights)
        self.lists = rule.state_lists()
        self._keys = [each.name if each.is_kept(self.precision) else None for each in self.lists]
        self._needs = [(k, option) for k, each in enumerate(self.lists) for option in each.needs]
        #: For each of the rule's lists: one that shows a gap in it to be meant, or else itself.
        self.stand_ins = [
            self._stand_in(k) for k, each in enumerate(self.lists) if each.is_the_rules
        ]

    def _stand_in(self, place: int) -> int:
        for rank in 1, 2:
            suits = [each.suits_rank(rank, self.precision) for each in self.lists]
            if not suits[place]:
                return next((k for k, key in enumerate(self._keys) if key and suits[k]), place)
        return place

    def keys(self, group: Mapping[str, Any]) -> tuple[str | None, ...]:
        """Each list's name, or None if a group with these options has no such state."""
        keys = self._keys.copy()
        for place, option in self._needs:
            # A tensor on a GPU counts as not zero, since reading it would wait for the device.
            if getattr(value := group[option], "is_cpu", True) and not value:
                keys[place] = None
        return tuple(keys)

    def used_by(self, group: Mapping[str, Any]) -> list[_core.StateList]:
        return [each for each, key in zip(self.lists, self.keys(group), strict=True) if key]
