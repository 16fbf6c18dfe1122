"""The key of a launch in a graph. It holds all that another process needs to run the same launch.

A key is "v1:" and a Python literal, which is a dict of `Key`'s fields. Exported graphs store it, so
a change to this format needs a new version, and the old one must still be read.
"""

from __future__ import annotations

import ast
import hashlib
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lanewise import _core, _operation
from lanewise._autograd.arguments import Lengths

_VERSION = "v1:"


class Key(NamedTuple):
    #: Of the function or kernel that was called.
    name: str
    #: For a built-in, the keywords that chose its kernel, such as a dtype. None for a user's.
    choices: dict[str, Any] | None
    #: For each order of derivative: the number of results, and which parameters want a gradient.
    derivation: list[tuple[int, list[bool]]]
    #: Of what the body did for the dtypes of the call.
    digest: str
    #: The flattened arguments, skip_if and results. Each is None, a bool, an integer, ("float", its
    #: bits), or one of the operator's lists ("read", "written" or "sizes") and a place in it.
    leaves: list[Any]
    lengths: Lengths
    #: How many of those arguments are the kernel's parameters.
    parameters: int

    def __str__(self) -> str:
        return _VERSION + repr(self._asdict())


def make(formula: _core.Formula, outline: _core.Outline, leaves: Any, lengths: Lengths) -> Key:
    choices = None if isinstance(formula.owner, _core.Kernel) else formula.choices
    name, derivation = _core.root_name(formula), _core.derivation_of(formula)
    return Key(
        name, choices, derivation, digest(outline), list(leaves), lengths, len(formula.parameters)
    )


def parse(text: str) -> Key:
    if not text.startswith(_VERSION):
        raise RuntimeError(
            f"lanewise::launch: this version of lanewise cannot read the key {text[:40]!r}; export "
            "the graph again"
        )
    return Key(**ast.literal_eval(text.removeprefix(_VERSION)))


def digest(outline: _core.Outline) -> str:
    return hashlib.sha256("".join(_core.recordings_of(outline)).encode()).hexdigest()[:32]


def to_literal(constant: Any) -> Any:
    """A float goes as its bits, since infinities and NaNs have no literals."""
    if isinstance(constant, np.generic):
        constant = constant.item()
    if constant is None or isinstance(constant, bool):
        return constant
    if isinstance(constant, int):
        return int(constant)
    return "float", struct.pack(">d", constant).hex()


def from_literal(leaf: Any) -> Any:
    """Leaves an operand as it is."""
    is_float = isinstance(leaf, tuple) and leaf[0] == "float"
    return struct.unpack(">d", bytes.fromhex(leaf[1]))[0] if is_float else leaf


def candidates(key: Key) -> Iterator[_core.Formula]:
    """This process's functions or kernels that have the key's name, the newest first."""
    for operation in reversed(list(_operation.by_key.values())):
        is_built_in = not isinstance(operation, _core.Kernel)
        if is_built_in != (key.choices is not None):
            continue
        if is_built_in and operation.__name__ == key.name:
            yield operation._formula(key.choices)
        elif not is_built_in and (formula := _core.Formula(operation)).name == key.name:
            yield formula
