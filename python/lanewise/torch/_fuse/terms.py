"""What a tensor was computed from, in a form that is equal for two spellings of one formula.

A term is a number, the name of an input, or a tuple of an operation and its operands. Sums and
products forget their order and their brackets. Nothing cancels, so no step can hide in a term.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

Term = Hashable


def _operands(operation: str, terms: Iterable[Any]) -> list[Term]:
    """With those of any term that has the same operation."""
    found: list[Term] = []
    for term in terms:
        if isinstance(term, tuple) and term[0] == operation:
            found += Counter(dict(term[1])).elements()
        else:
            found.append(term)
    return found


def _unordered(operation: str, operands: list[Term]) -> Term:
    return operands[0] if len(operands) == 1 else (operation, frozenset(Counter(operands).items()))


def total(*terms: Term) -> Term:
    return _unordered("+", [term for term in _operands("+", terms) if term != 0])


def product(*terms: Term) -> Term:
    factors = _operands("*", terms)
    # Authors write a constant such as sqrt(2 / pi) to different lengths.
    number = float(np.float32(math.prod(x for x in factors if isinstance(x, (int, float)))))
    others = [x for x in factors if not isinstance(x, (int, float))]
    return _unordered("*", others if number == 1 and others else [number, *others])


def _reciprocal(x: Term) -> Term:
    if isinstance(x, (int, float)):
        return 1 / x
    return ("rsqrt", x[1]) if isinstance(x, tuple) and x[0] == "sqrt" else ("reciprocal", x)


def _power(x: Term, exponent: Term) -> Term:
    if exponent in (2, 3):
        return product(x, x, x if exponent == 3 else 1)
    if exponent in (0.5, -0.5):
        return ("sqrt" if exponent == 0.5 else "rsqrt", x)
    return ("pow", x, exponent)


def mean(x: Term) -> Term:
    """Over the last axis, which stays."""
    return ("row mean", x)


def centered(x: Term) -> Term:
    return total(x, product(-1, mean(x)))


def normed(x: Term, eps: float, weight: Term, bias: Term) -> Term:
    scale = ("rsqrt", total(mean(product(x, x)), eps))
    return total(product(x, scale, 1 if weight is None else weight), 0 if bias is None else bias)


def _softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    return ("softplus", x, beta, threshold)


#: Element-wise ATen operations, from the terms of their arguments.
ARITHMETIC: dict[str, Callable[..., Term]] = {
    "add": lambda a, b, alpha=1: total(a, b if alpha == 1 else product(alpha, b)),
    "sub": lambda a, b, alpha=1: total(a, product(-alpha, b)),
    "mul": product,
    "div": lambda a, b: product(a, _reciprocal(b)),
    "neg": lambda x: product(-1, x),
    "reciprocal": _reciprocal,
    "pow": _power,
    "silu": lambda x: product(x, ("sigmoid", x)),
    "gelu": lambda x, approximate="none": ("gelu", x, approximate),
    "softplus": _softplus,
    "mish": lambda x: product(x, ("tanh", _softplus(x))),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: ("elu", x, alpha, scale, input_scale),
}
