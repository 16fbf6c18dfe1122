"""Seeded random kernels, beside NumPy's evaluation of the same expressions."""

import operator
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw
from support import Guarded, assert_same_bits, has_float64, put, tree_sum

FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS]
SHAPES = [(1,), (67,), (5, 33), (3, 4, 9), (40, 48), (9001,)]


def storage(dtype):
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def held_as(dtype):
    return np.dtype("float32" if dtype in ("float16", "bfloat16") else dtype)


@dataclass
class Term:
    """A value of the kernel: how to trace it, its dtype, and its elements before they round."""

    trace: object
    dtype: str
    values: np.ndarray
    is_number: bool = False

    def like(self):
        return (
            self.values.item()
            if self.is_number
            else torch.empty(1, dtype=getattr(torch, self.dtype))
        )

    def to(self, dtype):
        return self.values.astype(held_as(dtype))


def promoted(a, b):
    return str(torch.result_type(a.like(), b.like())).removeprefix("torch.")


def floating(dtype):
    return dtype if dtype in FLOATS else "float32"


def same(dtype):
    return dtype


def signed_like(dtype):
    return None if dtype == "bool" else dtype


def integral(dtype):
    return None if dtype in FLOATS else dtype


def integer(dtype):
    return None if dtype == "bool" else integral(dtype)


def only_float(dtype):
    return dtype if dtype in FLOATS else None


def shifted(shift):
    def plain(a, b):
        bits = 8 * a.itemsize
        inside = (b >= 0) & (b < bits)
        return np.where(inside, shift(a, b & (bits - 1)), shift(shift(a, bits - 1), 1))

    return plain


# The traced function, NumPy's, and the dtype in which it computes, or None where it is refused.
BINARY = [
    *[(op, op, same) for op in (operator.add, operator.mul, operator.add, operator.mul)],
    *[(op, op, same) for op in (operator.lt, operator.ge, operator.eq, operator.ne)],
    *[(op, op, integral) for op in (operator.and_, operator.or_, operator.xor)],
    *[(op, op, integer) for op in (operator.floordiv, operator.mod)],
    *[(op, shifted(op), integer) for op in (operator.lshift, operator.rshift)],
    (operator.sub, operator.sub, signed_like),
    (operator.truediv, operator.truediv, floating),
    (lw.min, lambda a, b: np.where((b < a) | (b != b), b, a), same),
    (lw.max, lambda a, b: np.where((b > a) | (b != b), b, a), same),
]
UNARY = [
    (operator.neg, operator.neg, signed_like),
    (operator.invert, operator.invert, integral),
    (abs, abs, same),
    (lw.sign, lambda x: np.where(x == 0, 0, np.sign(x)), signed_like),
    (lw.sqrt, np.sqrt, floating),
    (lw.rsqrt, lambda x: 1 / np.sqrt(x), floating),
    (lw.isnan, np.isnan, same),
    (lw.isfinite, np.isfinite, same),
    (lw.round, np.rint, only_float),
    (lw.floor, np.floor, only_float),
    (lw.ceil, np.ceil, only_float),
]


def applied(traced, plain, dtype, *terms):
    values = plain(*(term.to(dtype) for term in terms))
    dtype = "bool" if values.dtype == bool else dtype
    return Term(lambda *given: traced(*(term.trace(*given) for term in terms)), dtype, values)


def cast(x, dtype):
    if x.dtype in FLOATS and integer(dtype):
        info = np.iinfo(dtype)
        whole = [int(v) for v in np.clip(np.nan_to_num(x.values.astype("f8")), -1e30, 1e30).flat]
        values = np.array([min(max(v, info.min), info.max) for v in whole], dtype)
        values = values.reshape(x.values.shape)
    elif dtype == "bfloat16" and x.values.itemsize > 2 and x.values.dtype != np.float32:
        return None  # ml_dtypes would round twice
    else:
        values = x.values.astype(storage(dtype)).astype(held_as(dtype))
    return Term(lambda *given: lw.cast(x.trace(*given), dtype), dtype, values)


def grow(rng, terms, numbers, dtypes):
    """A new term from earlier ones, or None if their dtypes do not suit the operation."""

    def pick(choices):
        return choices[max(rng.integers(len(choices), size=2 if choices is terms else 1))]

    a, b = rng.permutation([pick(terms), pick(numbers if rng.random() < 0.25 else terms)])
    kind = rng.random()
    if kind < 0.55:
        traced, plain, compute = pick(BINARY)
        dtype = compute(promoted(a, b))
        return dtype and applied(traced, plain, dtype, a, b)
    x = pick(terms)
    if kind < 0.75:
        traced, plain, compute = pick(UNARY)
        return compute(x.dtype) and applied(traced, plain, compute(x.dtype), x)
    if kind < 0.87:
        return cast(x, pick(dtypes))
    dtype = promoted(a, b)
    return Term(
        lambda *given: lw.where(x.trace(*given) > 0, a.trace(*given), b.trace(*given)),
        dtype,
        np.where(x.values > 0, a.to(dtype), b.to(dtype)),
    )


def sample(rng, dtype, shape):
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if dtype in FLOATS:
        special = rng.choice([0.0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan], shape)
        return np.where(rng.random(shape) < 0.1, special, 8 * rng.normal(size=shape)).astype(
            storage(dtype)
        )
    wide = rng.integers(-(2**63), 2**63, shape)
    return np.where(rng.random(shape) < 0.3, wide, rng.integers(-9, 10, shape)).astype(dtype)


def remembered(term):
    """Traces a term once, however many others use it."""
    trace, traced = term.trace, []

    def once(*given):
        if not traced:
            traced.append(trace(*given))
        return traced[0]

    term.trace = once
    return term


@np.errstate(all="ignore")
def check_random_kernel(seed, device):
    rng = np.random.default_rng(seed)
    shape = SHAPES[rng.integers(len(SHAPES))]
    usable = [dtype for dtype in DTYPES if dtype != "float64" or has_float64(device)]
    dtypes = [str(dtype) for dtype in rng.choice(usable, 3)]
    shapes = shape, shape, shape[-1:] if rng.random() < 0.5 else shape
    arrays = [sample(rng, *each) for each in zip(dtypes, shapes, strict=True)]
    n, s, constant = int(rng.integers(0, 10)), float(rng.normal()), rng.choice([0, 1, 2]).item()

    def leaf(k, dtype, values, is_number=False):
        return Term(lambda *given: given[k], dtype, values, is_number)

    terms = [
        leaf(k, dtype, np.broadcast_to(x, shape).astype(held_as(dtype)))
        for k, (dtype, x) in enumerate(zip(dtypes, arrays, strict=True))
    ]
    numbers = [
        leaf(3, "int64", np.array(n), True),
        leaf(4, "float64", np.array(s), True),
        Term(lambda *_: constant, "int64", np.array(constant), True),
        Term(lambda *_: float(constant), "float64", np.array(float(constant)), True),
    ]
    while len(terms) < 20:
        if term := grow(rng, terms, numbers, usable):
            terms.append(remembered(term))

    results = terms[-6:]
    expected = [term.values.astype(storage(term.dtype)) for term in results]
    # A sum follows memory order, so with one the layouts are plain.
    summed = terms[-7] if rng.random() < 0.3 else None
    in_place = cast(terms[-8], dtypes[0]) if rng.random() < 0.5 else None

    @lw.kernel
    def random_kernel(a, b, c, *, n, s):
        if in_place:
            lw.assign(a, in_place.trace(a, b, c, n, s))
        values = tuple(term.trace(a, b, c, n, s) for term in results)
        return (*values, lw.sum(summed.trace(a, b, c, n, s))) if summed else values

    if summed:
        tensors = [put(x, device) for x in arrays]
        wide = "f8" if "float64" in (*dtypes, summed.dtype) else "f4"
        values = np.ascontiguousarray(summed.values)
        expected.append(tree_sum([values.astype(wide)]) if summed.dtype in FLOATS else values.sum())
    else:
        guarded = [Guarded(x, device, rng) for x in arrays]
        tensors = [each.tensor for each in guarded]
    for found, wanted in zip(random_kernel(*tensors, n=n, s=s), expected, strict=True):
        assert_same_bits(found, wanted)
    first = tensors[0] if summed else guarded[0].read()
    assert_same_bits(first, in_place.values.astype(arrays[0].dtype) if in_place else arrays[0])


@pytest.mark.parametrize("batch", range(8))
def test_random_kernels(batch, device):
    # A GPU compiles each one.
    for seed in range(batch, 1600 if device == "cpu" else 40, 8):
        try:
            check_random_kernel(seed, device)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


@pytest.mark.parametrize("target", lw.simd_targets())
def test_random_kernels_on_each_simd_target(target, cpu_settings):
    lw.set_simd_target(target)
    for seed in range(2000, 2150):
        check_random_kernel(seed, "cpu")
