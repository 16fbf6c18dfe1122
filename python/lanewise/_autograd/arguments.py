"""A call's arguments, each of which is one entry or a list of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

#: For each argument, the length of its list, or None.
Lengths = tuple[int | None, ...]


def flatten(arguments: Iterable[Any]) -> tuple[list[Any], Lengths]:
    leaves: list[Any] = []
    lengths: list[int | None] = []
    for argument in arguments:
        is_list = isinstance(argument, (list, tuple))
        leaves += argument if is_list else [argument]
        lengths.append(len(argument) if is_list else None)
    return leaves, tuple(lengths)


def nest(leaves: Iterable[Any], lengths: Lengths) -> list[Any]:
    rest = iter(leaves)
    return [next(rest) if n is None else list(itertools.islice(rest, n)) for n in lengths]


def mapped(function: Callable[[Any], Any], arguments: Iterable[Any]) -> list[Any]:
    leaves, lengths = flatten(arguments)
    return nest(map(function, leaves), lengths)


def entry(argument: Any, item: int) -> Any:
    return argument[item] if isinstance(argument, (list, tuple)) else argument


def labelled(names: Iterable[str], arguments: Iterable[Any]) -> Iterable[tuple[str, Any]]:
    """Each entry, with the name that an error gives it."""
    for name, argument in zip(names, arguments, strict=True):
        if isinstance(argument, (list, tuple)):
            yield from ((f"{name}[{place}]", x) for place, x in enumerate(argument))
        else:
            yield name, argument
