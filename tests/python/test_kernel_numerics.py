"""Promotion, integer edge cases and reductions inside kernels."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw
from support import assert_same_bits, put, tree_sum

TORCH_PROMOTES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]

add = lw.kernel(lambda a, b: a + b)
add_scalar = lw.kernel(lambda a, *, b: a + b)


def test_promotion_is_pytorchs():
    dtypes = [getattr(torch, name) for name in TORCH_PROMOTES]
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((2,), ())]
    for a, b in itertools.product(tensors, [*tensors, True, 3, 0.5]):
        assert add(a, b).dtype == add(b, a).dtype == torch.result_type(a, b), (a, b)
        if a.ndim > 0 and getattr(b, "ndim", 0) == 0:
            assert add_scalar(a, b=b).dtype == torch.result_type(a, b), (a, b)


def test_promotion_where_pytorch_has_no_rule():
    def promoted(a, b):
        return add(lw.empty((0,), a), lw.empty((0,), b)).dtype

    for a, b in itertools.product(INTEGERS, INTEGERS):
        if np.result_type(a, b).kind == "f":
            with pytest.raises(TypeError, match="no integer type holds both"):
                promoted(a, b)
        else:
            assert promoted(a, b) == np.result_type(a, b).name
    for a, b in itertools.product(FLOAT8, [*FLOAT8, "float16", "bfloat16", "float32", "float64"]):
        assert promoted(a, b) == (b if b in (a, "float64") else "float32")


def test_a_scalar_takes_the_compute_type_and_a_chain_rounds_once(device):
    x = put(np.array([1, 1000], np.float16), device)
    assert_same_bits(lw.kernel(lambda x, *, s: x * s / s)(x, s=2.0**20), x)


def floor_divide(a, b, _):
    return a // b if b else 0


def remainder(a, b, _):
    return a % b if b else 0


INTEGER_CASES = [
    (operator.add, lambda a, b, _: a + b),
    (operator.sub, lambda a, b, _: a - b),
    (operator.mul, lambda a, b, _: a * b),
    (operator.floordiv, floor_divide),
    (operator.mod, remainder),
    (operator.lshift, lambda a, b, bits: a << (b if 0 <= b < bits else bits)),
    (operator.rshift, lambda a, b, bits: a >> (b if 0 <= b < bits else bits)),
    (lw.min, lambda a, b, _: min(a, b)),
    (lambda a, b: abs(a), lambda a, b, _: abs(a)),
    (lambda a, b: -a, lambda a, b, _: -a),
    (lambda a, b: ~a, lambda a, b, _: ~a),
    (lambda a, b: a**5, lambda a, b, _: a**5),
    (lambda a, b: lw.sign(a), lambda a, b, _: (a > 0) - (a < 0)),
]
integer_cases = lw.kernel(lambda a, b: tuple(traced(a, b) for traced, _ in INTEGER_CASES))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_compiler_simplifies_around_a_zero(dtype, device):
    def identities(x, zero):
        return x * zero, zero / x, x / zero, zero + x, zero - x, x - x, x / x

    x = np.array([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan], dtype)
    found = lw.kernel(lambda x: (*identities(x, 0.0), *identities(x, lw.cast(x < x, dtype))))
    with np.errstate(all="ignore"):
        assert_same_bits([y.numpy() for y in found(put(x, device))], identities(x, dtype(0)) * 2)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_edges_agree_with_pythons_integers(dtype, device):
    info = np.iinfo(dtype)
    near = 0, 7, -7, info.bits, info.min, info.max, info.max // 2
    edges = sorted(
        {n + d for n in near for d in (-2, -1, 0, 1, 2) if info.min <= n + d <= info.max}
    )
    column = np.array(edges, dtype)[:, None]
    results = integer_cases(put(column, device), put(column.T, device))
    for k, (found, (_, plain)) in enumerate(zip(results, INTEGER_CASES, strict=True)):
        exact = [[plain(a, b, info.bits) for b in edges] for a in edges]
        wrapped = [[(n - info.min) % 2**info.bits + info.min for n in row] for row in exact]
        assert (found.dtype, found.numpy().tolist()) == (dtype, wrapped), k


def test_a_wider_scalar_divisor_wraps_before_it_is_tested_for_zero(device):
    x, wide = put(np.int8([5, -5]), device), put(np.int32(256), device)
    for found in lw.kernel(lambda x, *, by: (x // by, x % by))(x, by=wide):
        assert_same_bits(found, np.int8([0, 0]))


sums = lw.kernel(lambda x: (lw.sum(x), lw.sum(x, per_tensor=True), lw.sum(1)))
maxima = lw.kernel(lambda x: (lw.amax(x), lw.amax(x, per_tensor=True)))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float64])
def test_sums_follow_the_tree(dtype, device):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=size).astype(dtype) for size in (1, 1025, 8192, 8193, 70001)]
    wide = [x.astype(np.float64 if dtype == np.float64 else np.float32) for x in arrays]
    total, each, count = sums([put(x, device) for x in arrays])
    assert_same_bits(total, tree_sum(wide))
    assert_same_bits(each, [tree_sum([x]) for x in wide])
    assert_same_bits(count, np.int64(sum(x.size for x in arrays)))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64"])
def test_integer_reductions_are_exact(dtype, device):
    noise = np.random.default_rng(1).integers(0, 2**64, 9000, np.uint64)
    x = noise > 2**63 if dtype == "bool" else noise.astype(dtype)
    arrays = [x, np.sort(x)[:5]]
    tensors = [put(array, device) for array in arrays]
    assert_same_bits(sums(tensors)[1], [array.sum() for array in arrays])
    total, each = maxima(tensors)
    assert_same_bits(total, x.max())
    assert_same_bits(each, [array.max() for array in arrays])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_maxima_with_nan_and_signed_zeros(dtype, device):
    nan, inf = np.nan, np.inf
    cases = [
        ([-3, -2, -inf], -2),
        ([-inf], -inf),
        ([], -inf),
        ([-0.0, -1], -0.0),
        ([-0.0, 0.0, -0.0], 0.0),
        ([inf, nan, 1], nan),
        ([inf, -nan, 1], nan),
        ([*range(20000), inf], inf),
    ]
    total, each = maxima([put(np.array(values, dtype), device) for values, _ in cases])
    assert_same_bits(each, np.array([largest for _, largest in cases], dtype))
    assert np.isnan(total.numpy())


COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@lw.kernel
def compared(x, *, s):
    """The truths come as the bits of one integer."""
    truths = [compare(a, b) for compare in COMPARISONS for a, b in [(x, s), (s, x)]]
    bits = sum(lw.cast(truth, "int32") << k for k, truth in enumerate(truths))
    return bits, lw.min(x, s), lw.max(s, x), lw.clamp(x, s), x >> s


def edges(dtype):
    info = np.iinfo(dtype)
    near = {sign * 2**k + d for k in (0, 7, 8, 31, 32, 63) for sign in (1, -1) for d in (-1, 0, 1)}
    return sorted(v for v in near | {info.min, info.max} if info.min <= v <= info.max)


@pytest.mark.parametrize("scalar_type", ["int8", "int32", "int64", "uint32", "uint64"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_a_scalar_that_does_not_fit_compares_by_its_value(dtype, scalar_type, device):
    xs, info = edges(dtype), np.iinfo(dtype)
    x = put(np.array(xs, dtype), device)
    for s in edges(scalar_type):
        found = [y.numpy().tolist() for y in compared(x, s=put(np.array(s, scalar_type), device))]
        truths = [[f(a, b) for f in COMPARISONS for a, b in [(v, s), (s, v)]] for v in xs]
        assert found[0] == [sum(t << k for k, t in enumerate(row)) for row in truths], s
        nearest = min(max(s, info.min), info.max)
        assert found[1] == [min(v, nearest) for v in xs], s
        assert found[2] == found[3] == [max(v, nearest) for v in xs], s
        assert found[4] == [v >> (s if 0 <= s < info.bits else 64) for v in xs], s


def test_no_index_lies_before_a_negative_position(device):
    up_to = lw.kernel(lambda x, *, pos: lw.element_index() <= pos)
    x = put(np.zeros(3, np.float32), device)
    for pos, expected in [(-1, [False] * 3), (1, [True, True, False])]:
        for given in pos, put(np.array(pos, np.int32), device):
            assert up_to(x, pos=given).numpy().tolist() == expected
