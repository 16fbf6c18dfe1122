import math
from decimal import Decimal

import numpy as np
import pytest

import lanewise as lw
from support import TRAINABLE, Guarded, assert_same_bits, put, tree_sum

ORDERS = [1, 2, math.inf, 0.5, 3, 7.5]


def true_norm(arrays, order):
    sizes = np.abs(np.concatenate([x.ravel().astype(np.longdouble) for x in arrays]))
    return sizes.max(initial=0) if order == math.inf else (sizes**order).sum() ** (1 / order)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", TRAINABLE)
def test_norms_in_total_and_per_tensor(device, dtype, order):
    rng = np.random.default_rng(2)
    values = [rng.normal(0, 3, shape).astype(dtype) for shape in [0, (), (3, 5), 0, (70, 300), 0]]
    tensors = [Guarded(x, device, rng).tensor for x in values]
    result, tolerance = (np.float64, 1e-14) if dtype == np.float64 else (np.float32, 3e-6)
    total, each = lw.norm(tensors, order).numpy(), lw.norm(tensors, order, True).numpy()
    assert (total.dtype, total.shape, each.dtype, each.shape) == (result, (), result, (6,))
    np.testing.assert_allclose(total, true_norm(values, order), rtol=tolerance)
    np.testing.assert_allclose(each, [true_norm([x], order) for x in values], rtol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_follow_the_documented_tree(device, dtype):
    rng = np.random.default_rng(3)
    values = [rng.normal(size=n).astype(dtype) for n in [5, 8192, 0, 100_001, 9_000_000, 1025]]
    values.append(rng.normal(size=(30, 40, 50)).astype(dtype).transpose(2, 0, 1))
    tensors = [put(x, device) for x in values]
    assert_same_bits(lw.norm(tensors, 1).numpy(), tree_sum([abs(x) for x in values]))
    assert_same_bits(lw.norm(tensors).numpy(), np.sqrt(tree_sum([x * x for x in values])))
    each = np.array([tree_sum([abs(x)]) for x in values])
    assert_same_bits(lw.norm(tensors, 1, per_tensor=True).numpy(), each)


def test_a_sum_ignores_alignment_and_how_dtypes_interleave(device):
    rng = np.random.default_rng(4)
    values = [rng.normal(size=20001).astype(t) for t in [np.float16, np.float32] * 3]
    shifted = [put(np.concatenate([x[:1], x]), device).as_strided(x.shape, [1], 1) for x in values]
    expected = tree_sum([abs(x.astype(np.float32)) for x in values])
    assert_same_bits(lw.norm(shifted, 1).numpy(), expected)


@pytest.mark.parametrize("order", [2, 3, 0.5])
@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [(np.float32, range(-124, 112, 5)), (np.float64, range(-1020, 1005, 27))],
)
def test_no_normal_norm_overflows_or_underflows(device, dtype, exponents, order):
    pattern = np.array([1, -0.75, 0.3, 2.0**-9, 0] * 20)
    values = [np.ldexp(pattern, exponent).astype(dtype) for exponent in exponents]
    values = [np.where(abs(x) < np.finfo(dtype).tiny, 0, x) for x in values]
    found = lw.norm([put(x, device) for x in values], order, per_tensor=True).numpy()
    power = Decimal(order)
    expected = [
        float(sum(abs(Decimal(float(v))) ** power for v in x) ** (1 / power)) for x in values
    ]
    np.testing.assert_allclose(found, expected, rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("order", ORDERS)
def test_norms_of_special_values(device, order):
    rows = [[0, -0.0], [1, np.inf], [np.nan, 1], [np.inf, np.nan], [1e30, np.nan], [1e-30, np.nan]]
    found = lw.norm([put(np.float32(row), device) for row in rows], order, per_tensor=True)
    assert_same_bits(found.numpy(), np.float32([0, np.inf, np.nan, np.nan, np.nan, np.nan]))


def test_a_lone_element_of_any_size_is_the_norm(device):
    """On both sides of the bounds between the three classes of squares, at scattered places."""
    sizes = np.float32([2.0**e * f for e in (-100, -50, 40, 100) for f in (0.5, 1, -2)])
    rows = np.zeros((len(sizes), 9001), np.float32)
    rows[np.arange(len(sizes)), np.linspace(0, 9000, len(sizes), dtype=int)] = sizes
    norms = lw.norm([put(row, device) for row in rows], per_tensor=True)
    assert_same_bits(norms.numpy(), abs(sizes))


@lw.kernel
def sums_by_size(x, y):
    outlier = abs(x) > 100
    kept = lw.where(outlier, 0, x)
    lw.assign(x, y + 1)
    return (
        kept * 2,
        lw.sum(lw.where(outlier, y, 0)),
        lw.sum(kept * y),
        lw.sum(lw.where(outlier, x, 1)),
        lw.sum(lw.where(abs(kept) < 0.01, 1.0, y)),
    )


@lw.kernel
def small_ones(x):
    small = abs(x) < 1e-6
    return lw.sum(lw.where(small, x, 0)), lw.sum(lw.where(small, 1.0, x)), lw.sum(abs(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("target", lw.simd_targets())
def test_sums_that_few_tiles_add_to(cpu_settings, target, dtype):
    """The CPU leaves such a sum out of a tile that has nothing for it."""
    lw.set_simd_target(target)
    x, y = np.random.default_rng(5).normal(size=(2, 20_011)).astype(dtype)
    x[[5, 3000, 9000, 9001, 13_000, 20_010]] = [-500, 100, 1e-7, 1e-6, 0, 101]
    outlier, small = abs(x) > 100, abs(x) < dtype(1e-6)
    kept, overwritten = np.where(outlier, 0, x), x.copy()
    doubled, *sums = sums_by_size(overwritten, y)
    assert_same_bits(doubled, kept * 2)
    assert_same_bits(overwritten, y + 1)
    terms = [np.where(outlier, y, 0), kept * y, np.where(outlier, x, 1)]
    terms += [np.where(abs(kept) < dtype(0.01), 1, y)]
    terms += [np.where(small, x, 0), np.where(small, 1, x), abs(x)]
    for found, each in zip([*sums, *small_ones(x)], terms, strict=True):
        assert_same_bits(np.asarray(found), tree_sum([each]))


def test_one_float64_widens_the_whole_norm(device):
    found = lw.norm([put(np.float16([3]), device), put(np.float64([4]), device)]).numpy()
    assert_same_bits(found, np.array(5.0))


@pytest.mark.parametrize("order", ORDERS)
def test_the_norm_of_nothing_is_zero(order):
    assert lw.norm([], order).numpy() == 0
    assert lw.norm([], order, per_tensor=True).shape == (0,)


def test_clipping_survives_a_sum_of_squares_that_would_overflow(device):
    grad = put(np.full(100, 1e20, np.float32), device)
    np.testing.assert_allclose(lw.clip_grad_norm_([grad], 1.0).numpy(), 1e21, rtol=1e-6)
    np.testing.assert_allclose(grad.numpy(), 0.1, rtol=1e-6)


def test_clipping_leaves_small_gradients(device):
    values = np.float32([0.3, -0.4])
    grad = put(values, device)
    lw.clip_grad_norm_(grad, 1.0)
    assert_same_bits(grad.numpy(), values)


def test_clipping_by_value(device):
    grad = put(np.float32([-3, 0.5, np.nan, 9]), device)
    lw.clip_grad_value_([grad], 2)
    assert_same_bits(grad.numpy(), np.float32([-2, 0.5, np.nan, 2]))


@pytest.mark.parametrize("order", [0, -1, math.nan, -math.inf])
def test_a_bad_order_is_refused(order):
    with pytest.raises(ValueError, match=r"norm: ord is .*, but must be positive or infinite"):
        lw.norm([np.ones(2)], order)
