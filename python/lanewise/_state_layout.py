"""A rule's declared state, read for one choice of the low-precision options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lanewise import _core

#: `state_dtype`, `rounding`, `seed`, `master_weights` and `state_bits`.
Options = tuple[Any, str, int, bool, int | None]


class Coding(NamedTuple):
    """A state of the rule, and the two lists that hold it in 8 bits."""

    plain: _core.StateList
    codes: _core.StateList
    scales: _core.StateList


class StateLayout:
    """The lists that a step takes after the gradients. What they are is decided in C++."""

    def __init__(self, rule: _core.Rule, options: Options) -> None:
        state_dtype, rounding, seed, master_weights, bits = self.options = options
        self.precision = _core.Precision(state_dtype, rounding, seed % 2**64, master_weights, bits)
        self.lists = rule.state_lists()
        coded = [each for each in self.lists if each.is_coded]
        self.codings = [
            Coding(self.lists[codes.stands_for], codes, scales)
            for codes, scales in zip(coded[::2], coded[1::2], strict=True)
        ]
        self._rule = rule
        self._keys = [each.name if each.is_kept(self.precision) else None for each in self.lists]
        self._needs = [(k, option) for k, each in enumerate(self.lists) for option in each.needs]
        #: For each of the rule's lists: one that shows a gap in it to be meant, or else itself.
        self.stand_ins = [
            self._stand_in(k) for k, each in enumerate(self.lists) if each.is_the_rules
        ]

    def _stand_in(self, place: int) -> int:
        for k, each in enumerate(self.lists):
            if each.is_coded and each.stands_for == place:
                return k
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

    def is_coded(self, coding: Coding, rank: int) -> bool:
        """Whether a parameter of so many dimensions keeps that state in 8 bits."""
        return coding.codes.suits_rank(rank, self.precision)

    def check_state_bits(self, groups: Sequence[Mapping[str, Any]]) -> None:
        used = {key for group in groups for key in self.keys(group)}
        unused = [each.name for each in self.lists if each.name not in used]
        self._rule.check_state_bits(self.precision, unused)
