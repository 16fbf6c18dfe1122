"""Sharded master remainders in a `state_dict`: int32, since no collective can gather int16."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from lanewise.torch._sharding import local, placements

States = dict[Any, dict[str, Any]]

_KEY = "master_remainder"


def narrowed(where: str, value: torch.Tensor) -> torch.Tensor:
    narrow = value.to(torch.int16)
    if not value.is_meta and not torch.equal(local(narrow).int(), local(value)):
        raise ValueError(f"{where} has values that are out of int16's range")
    return narrow


class _Link:
    """Between a remainder and its wide copy, for as long as the copy is in use."""

    def __init__(self, narrow: torch.Tensor, wide: Any) -> None:
        self._narrow = local(narrow)
        # Neither keeps `wide` alive. Writes to a DTensor and to its shard are counted apart.
        self._wide, self._shard = wide.detach(), wide._local_tensor
        self._seen = self._versions()
        weakref.finalize(wide, self.take)

    def _versions(self) -> tuple[int, int]:
        return self._wide._version, self._shard._version

    def take(self) -> None:
        if self._versions() != self._seen:
            self._narrow.copy_(self._shard.view_as(self._narrow))
            self._seen = self._versions()

    def give(self) -> None:
        self._shard.copy_(self._narrow.view_as(self._shard))
        self._seen = self._versions()


class WideCopies:
    """Keeps them in step with the state, as the other tensors of a `state_dict` are by sharing it.

    A distributed checkpoint relies on that, since it loads in place.
    """

    def __init__(self) -> None:
        self._links: weakref.WeakSet[_Link] = weakref.WeakSet()

    @torch.inference_mode(False)  # in which tensors would not count their writes
    def put_in(self, states: States) -> States:
        self.take_writes()
        states = dict(states)
        for name, state in states.items():
            if placements(state.get(_KEY)):
                states[name] = state | {_KEY: (wide := state[_KEY].int())}
                self._links.add(_Link(state[_KEY], wide))
        return states

    def take_writes(self) -> None:
        for link in self._links:
            link.take()

    def refresh(self) -> None:
        for link in self._links:
            link.give()
