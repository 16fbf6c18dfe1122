"""Reductions over rows, blocks and columns, to the bit, against groups.py."""

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from groups import by_blocks, column_sum, largest, smallest, spread, tree
from support import Guarded, assert_same_bits, put, scalar, tree_sum

F32 = np.float32
BF16 = ml_dtypes.bfloat16
WIDTHS = [1, 2, 3, 8, 13, 32, 96, 128, 1000, 1024, 2304, 4097, 8192, 12288, 50257, 2**20]


def values(rng, shape, dtype=F32):
    """Of many sizes, so that another order of a sum gives other bits."""
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-4, 5, shape)).astype(dtype)


def random_shape(rng, least_rank=1, most=60_000):
    rank = rng.integers(least_rank, 5)
    shape = [int(rng.choice([1, 2, 3, 5, 8, 33, 70])) for _ in range(rank - 1)]
    shape.append(int(rng.choice([1, 2, 7, 16, 40, 64, 129, 256, 1100, 2048, 9000])))
    while np.prod(shape) > most:
        shape[np.argmax(shape[:-1])] //= 2
    return tuple(shape)


def assert_all_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert_same_bits(ours.numpy(), theirs)


@lw.kernel
def standardize(x, weight):
    centred = x - lw.mean(x, axis=-1)
    variance = lw.mean(centred * centred, axis=-1)
    return (
        centred / lw.sqrt(variance + 1) * weight,
        variance,
        lw.amax(x, dim=-1) - lw.amin(centred, axis=-1),
    )


def standardized(x, weight):
    dtype, x, width = x.dtype, x.astype(F32), F32(x.shape[-1])
    centred = x - tree(x) / width
    variance = tree(centred * centred) / width
    results = (
        centred / np.sqrt(variance + 1) * weight.astype(F32),
        variance,
        largest(x) - smallest(centred),
    )
    return [y.astype(dtype) for y in results]


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("width", WIDTHS)
def test_rows_of_any_width(device, width, dtype):
    rng = np.random.default_rng(width)
    x, weight = values(rng, (max(20_000 // width, 2), width), dtype), values(rng, width, dtype)
    assert_all_same(standardize(put(x, device), put(weight, device)), standardized(x, weight))


@pytest.mark.parametrize("seed", range(24))
def test_rows_in_any_layout(device, seed):
    rng = np.random.default_rng(seed)
    shape, dtype = random_shape(rng), [F32, BF16][seed % 2]
    x, weight = values(rng, shape, dtype), values(rng, shape[-1], dtype)
    expected = standardized(x, weight)
    out = [Guarded(np.zeros_like(y), device, rng) for y in expected]
    inputs = [Guarded(each, device, rng).tensor for each in (x, weight)]
    standardize(*inputs, out=tuple(place.tensor for place in out))
    for place, y in zip(out, expected, strict=True):
        assert_same_bits(place.read(), y)


@pytest.mark.parametrize("seed", range(6))
def test_a_list_of_mixed_shapes_and_dtypes(device, seed):
    rng = np.random.default_rng(seed)
    xs = [values(rng, random_shape(rng, most=9000), rng.choice([F32, BF16])) for _ in range(7)]
    xs.insert(3, np.zeros((0, 5), F32))
    weights = [values(rng, x.shape[-1], x.dtype) for x in xs]
    found = standardize([put(x, device) for x in xs], [put(w, device) for w in weights])
    for results, x, weight in zip(zip(*found, strict=True), xs, weights, strict=True):
        assert_all_same(results, standardized(x, weight))


@pytest.mark.parametrize("width", [100, 4096])
def test_a_row_has_the_same_bits_alone_and_in_a_batch(device, width):
    rng = np.random.default_rng(0)
    x, weight = values(rng, (257, width)), put(values(rng, width), device)
    alone = standardize(put(x[200], device), weight)[0].numpy()
    for rows in 255, 257:
        assert_same_bits(standardize(put(x[:rows], device), weight)[0].numpy()[200], alone)


def scaled_by_blocks(block):
    @lw.kernel
    def scale(x):
        top = lw.amax(abs(x), block=block) + 1
        return x / top, top, lw.sum(x / top, block=block), lw.mean(x, block=block)

    return scale


BLOCKS = [
    1,
    2,
    4,
    16,
    32,
    128,
    1024,
    4096,
    2**15,
    (1, 8),
    (2, 2),
    (8, 1),
    (16, 16),
    (128, 128),
    (4, 2048),
    (512, 256),
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_blocks(device, block, seed):
    rng = np.random.default_rng([seed, *np.atleast_1d(block)])
    shape = [(130, 200), (3, 40_000), random_shape(rng, 2)][seed]
    x = values(rng, shape)
    top = by_blocks(largest, abs(x), block) + 1
    scaled = x / spread(top, shape, block)
    count = by_blocks(tree, np.ones_like(x), block)
    expected = scaled, top, by_blocks(tree, scaled, block), by_blocks(tree, x, block) / count
    given = Guarded(x, device, rng).tensor if seed == 2 else put(x, device)
    assert_all_same(scaled_by_blocks(block)(given), expected)


@pytest.mark.parametrize("block", [4, 128, 2048, (8, 16), (128, 128)], ids=str)
@pytest.mark.parametrize("shape", [(2, 37, 300), (5, 12288)], ids=str)
def test_a_norm_and_its_blocks_in_one_kernel(device, shape, block):
    @lw.kernel
    def both(x):
        y = x / lw.sum(abs(x), axis=-1)
        top = lw.amax(y, block=block)
        return y - top, top, lw.sum(y - top, axis=-1)

    x = values(np.random.default_rng(1), shape)
    y = x / tree(abs(x))
    top = by_blocks(largest, y, block)
    rest = y - spread(top, shape, block)
    assert_all_same(both(put(x, device)), (rest, top, tree(rest)))


@pytest.mark.parametrize("shape", [(3, 200), (2, 9000)], ids=str)
def test_a_reduction_of_groups_takes_each_once(device, shape):
    @lw.kernel
    def nested(x):
        top = lw.amax(x, block=16)
        rows = lw.sum(top, axis=-1)
        return lw.sum(top, block=64), rows, lw.mean(top, axis=-1), lw.sum(rows), lw.sum(top, axis=0)

    x = values(np.random.default_rng(2), shape)
    top = by_blocks(largest, x, 16)
    rows = tree(top)
    expected = (
        by_blocks(tree, top, 4),
        rows,
        rows / F32(top.shape[-1]),
        tree_sum([rows]),
        tree(top, 0),
    )
    assert_all_same(nested(put(x, device)), expected)


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("gains", [(), (1,), (3, 1, 1)], ids=str)
def test_an_operand_that_is_constant_over_a_square_keeps_it_whole(device, gains, width):
    @lw.kernel
    def scales(x, gain):
        scale = lw.amax(x, block=(4, 8)) * (gain * gain)
        return scale, lw.sum(scale, block=(8, 8)), x * gain - scale

    rng = np.random.default_rng(11)
    x, gain = values(rng, (3, 10, width)), np.asarray(values(rng, gains))
    scale = by_blocks(largest, x, (4, 8)) * (gain * gain)
    expected = scale, by_blocks(tree, scale, (2, 1)), x * gain - spread(scale, x.shape, (4, 8))
    assert_all_same(scales(put(x, device), put(gain, device)), expected)


def test_an_operand_that_cannot_change_a_value_still_shapes_it(device):
    def body(x, where, sum):
        row, total = sum(x, axis=-1), sum(x)
        unmoved = [where(x > 0, each, each) for each in (row, total)]
        return *unmoved, where(True, row, x), (row > 0) & False

    x = np.arange(-4, 8, dtype=F32).reshape(3, 4)
    kernel = lw.kernel(lambda x: body(x, lw.where, lw.sum))
    expected = body(x, np.where, lambda x, axis=None: x.sum(axis, keepdims=True))
    assert_all_same(kernel(put(x, device)), expected)


def test_a_tensor_of_rows_takes_any_value_that_is_constant_along_them(device):
    @lw.kernel
    def update(x, count, total):
        lw.assign(count, count + 1)
        lw.assign(total, lw.sum(x))
        return lw.sum(x, axis=-1) * count

    x, count, total = (put(np.full((3, width), 2, F32), device) for width in (5, 1, 1))
    expected = [np.full((3, 1), value, F32) for value in (20, 3, 30)]
    assert_all_same([update(x, count, total), count, total], expected)


@pytest.mark.parametrize("block", [2, 32, 4096, (4, 8), (128, 128)], ids=str)
def test_an_input_with_an_element_for_each_block(device, block):
    @lw.kernel
    def rescale(codes, scales):
        scale = lw.per_block(scales, block=block)
        lw.assign(scales, lw.amax(abs(codes * scale), block=block))
        return codes * scale, scale * 2

    rng = np.random.default_rng(3)
    codes = rng.integers(-100, 100, (2, 131, 5000), np.int8)
    scales = values(rng, by_blocks(largest, codes.astype(F32), block).shape)
    given = put(scales, device)
    x = codes * spread(scales, codes.shape, block)
    assert_all_same(
        [*rescale(put(codes, device), given), given],
        (x, scales * 2, by_blocks(largest, abs(x), block)),
    )


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1, 5), (0,)),
        ((1000, 2), (0,)),
        ((70, 128), (0,)),
        ((33, 2304), (-2,)),
        ((35, 9000), (0,)),
        ((5, 40, 24), (0, 1)),
        ((5, 40, 24), (1,)),
        ((40, 3, 2, 7), (0, 2)),
        ((0, 7), (0,)),
    ],
    ids=str,
)
@pytest.mark.parametrize("beside_a_row", [False, True])
def test_column_sums(device, shape, axes, beside_a_row):
    @lw.kernel
    def columns(x):
        y = x * lw.amax(x, axis=-1) if beside_a_row else x * 3
        return y, lw.sum(y, axis=axes), lw.mean(y * y, axis=axes), lw.amax(y, axis=axes)

    rng = np.random.default_rng(4)
    x = values(rng, shape)
    y = x * largest(x) if beside_a_row else x * 3
    with np.errstate(invalid="ignore"):
        mean = column_sum(y * y, axes) / F32(np.prod([shape[axis] for axis in axes]))
    for given in put(x, device), Guarded(x, device, rng).tensor:
        assert_all_same(columns(given), (y, column_sum(y, axes), mean, largest(y, axes)))


def test_sums_over_several_sets_of_axes(device):
    x = values(np.random.default_rng(5), (6, 5, 4, 37))
    found = lw.kernel(
        lambda x: (lw.sum(x, axis=(0, 2, 3)), lw.sum(x, axis=0), lw.sum(x, axis=(1, 2)))
    )(put(x, device))
    channels = tree(tree(x).transpose(1, 0, 2, 3).reshape(5, -1)).reshape(1, 5, 1, 1)
    assert_all_same(found, (channels, column_sum(x, [0]), column_sum(x, [1, 2])))


def test_elements_use_totals(device):
    @lw.kernel
    def shares(x):
        y = x / lw.sum(abs(x)) - lw.amin(x, per_tensor=True)
        lw.assign(x, y / lw.amax(y))
        return lw.sum(y, True), lw.sum(lw.amax(y, True)), lw.mean(x)

    rng = np.random.default_rng(6)
    xs = [values(rng, shape) for shape in [(3, 5), (20_000,), ()]]
    total = tree_sum([abs(x) for x in xs])
    ys = [x / total - x.min() for x in xs]
    tops = np.array([y.max() for y in ys])
    given = [put(x, device) for x in xs]
    expected = np.array([tree_sum([y]) for y in ys]), tree_sum([tops]), tree_sum(xs) / F32(20_016)
    assert_all_same(shares(given), expected)
    assert_all_same(given, [y / tops.max() for y in ys])


def test_a_total_keeps_the_dtype_of_the_elements_that_use_it(device):
    y = lw.kernel(lambda x: x / lw.sum(x))(put(np.array([1, 3], BF16), device))
    assert_same_bits(y.numpy(), np.array([0.25, 0.75], BF16))


def test_a_total_of_what_rows_give(device):
    @lw.kernel
    def loss(logits, target):
        picked = lw.sum(lw.where(lw.index(-1) == target, logits, 0), axis=-1)
        each = lw.where(target < 0, 0, lw.amax(logits, axis=-1) - picked)
        return each, lw.sum(each), lw.sum(logits - each)

    rng = np.random.default_rng(7)
    logits, target = values(rng, (9, 3000)), rng.integers(-1000, 3000, (9, 1))
    each = np.where(target < 0, 0, largest(logits) - np.take_along_axis(logits, target, 1))
    expected = each, tree_sum([each]), tree_sum([by_blocks(tree, logits - each, 1024)])
    assert_all_same(loss(put(logits, device), put(target, device)), expected)


def test_index_and_uniform_follow_the_logical_order_and_noise_the_memory(device):
    @lw.kernel
    def places(x, *, seed):
        noise = lw.random_bits(seed) + lw.cast(lw.amax(x, axis=-1), "uint32")
        return lw.index(0) * 10_000 + lw.index(-2) * 100 + lw.index(2), lw.uniform(seed), noise

    bits = lw.kernel(lambda x, *, seed: lw.random_bits(seed))
    zeros = np.zeros((3, 4, 50), F32)
    i, j, k = np.indices(zeros.shape)
    uniform = (bits(zeros, seed=9) >> 8).astype(F32) / 2**24
    for x in zeros, np.asfortranarray(zeros):
        assert_all_same(
            places(put(x, device), seed=9), (i * 10_000 + j * 100 + k, uniform, bits(x, seed=9))
        )


def test_special_values_and_lanes_past_the_end(device):
    x = np.full((4, 13), -2, F32)
    x[1, 12], x[2], x[3] = np.nan, -0.0, 2.0**-149
    given = put(x, device)
    assert_same_bits(lw.amax(given, axis=-1).numpy()[:, 0], F32([-2, np.nan, -0.0, 2.0**-149]))
    assert_same_bits(lw.amin(given, block=8).numpy()[:2], F32([[-2, -2], [-2, np.nan]]))
    assert_same_bits(lw.sum(given, axis=-1).numpy()[:, 0], F32([-26, np.nan, 0, 13 * 2.0**-149]))
    empty = put(np.zeros((2, 0), F32), device)
    for function, value in (lw.sum, 0), (lw.mean, np.nan), (lw.amax, -np.inf), (lw.amin, np.inf):
        assert_same_bits(function(empty, axis=-1).numpy(), np.full((2, 1), value, F32))
    assert lw.sum(empty, block=4).shape == (2, 0)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint32, np.int64, np.float64])
def test_other_dtypes(device, dtype):
    rng = np.random.default_rng(8)
    x = (
        values(rng, (5, 700), dtype)
        if dtype == np.float64
        else rng.integers(-(2**40), 2**40, (5, 700)).astype(dtype)
    )
    given = put(x, device)
    total = tree(x) if dtype == np.float64 else x.sum(-1, keepdims=True)
    found = lw.kernel(lambda x: (lw.sum(x, axis=-1), lw.amax(x, axis=-1), lw.amin(x, axis=0)))(
        given
    )
    assert_all_same(found, (total, x.max(-1, keepdims=True), x.min(0, keepdims=True)))


@pytest.mark.parametrize("shape", [(3, 0), (0, 3), (0, 0), (5, 3), (3, 20_000)], ids=str)
def test_a_flag_sees_each_row_and_no_other(device, shape):
    @lw.kernel
    def check(x, *, flag):
        lw.raise_if(lw.sum(x, axis=-1) == 0, flag)

    x = np.ones(shape, F32)
    for _ in range(2):
        flag = scalar(0, device)
        check(put(x, device), flag=flag)
        assert_all_same([flag], [F32((x.sum(-1) == 0).any())])
        x[-1:] = 0


@pytest.mark.parametrize("width", [70, 20_000])
def test_effects_beside_groups(device, width):
    @lw.kernel
    def update(x, running, *, count, flag):
        lw.assign(count, count + 1)
        top = lw.amax(x, axis=-1)
        lw.raise_if(top > 1e6, flag)
        lw.assign(running, running + top)
        lw.assign(x, (x - top) * count * running)

    x, running = values(np.random.default_rng(9), (6, width)), np.full((6, 1), 3, F32)
    x[4, 5] = 2e6
    given = [put(x, device), put(running, device), scalar(2, device), scalar(0, device)]
    for skip, expected in (
        (1, (x, running, F32(2), F32(0))),
        (0, ((x - largest(x)) * 2 * 3, running + largest(x), F32(3), F32(1))),
    ):
        update(*given[:2], count=given[2], flag=given[3], skip_if=scalar(skip, device))
        assert_all_same(given, expected)


def test_every_simd_target_and_thread_count_agrees(cpu_settings):
    rng = np.random.default_rng(10)
    x, weight = values(rng, (300, 1100), BF16), values(rng, 1100, BF16)
    for threads, target in enumerate(lw.simd_targets(), 1):
        lw.set_num_threads(threads)
        lw.set_simd_target(target)
        for ours, theirs in zip(standardize(x, weight), standardized(x, weight), strict=True):
            assert_same_bits(ours, theirs)
        wide = x.astype(F32)
        assert_same_bits(lw.sum(wide, axis=0), column_sum(wide, [0]))


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x, s: x * lw.sum(x, axis=2), ValueError, "no axis 2: x has 2 dimensions"),
        (lambda x, s: lw.index(-3) + x, ValueError, "no axis -3"),
        (lambda x, s: lw.sum(x, axis=(1, -1)), ValueError, "names axis -1 twice"),
        (lambda x, s: lw.sum(x, axis=()), ValueError, "sum: axis names 0 axes"),
        (lambda x, s: lw.sum(x, axis=0.5), TypeError, "sum: axis is 0.5, but must be a constant"),
        (
            lambda x, s: lw.amax(x, block=24),
            ValueError,
            "amax: block has a side of 24, .* power of two",
        ),
        (lambda x, s: lw.amax(x, block=(0, 2)), ValueError, "a side of 0"),
        (lambda x, s: lw.amax(x, block=(2, 2, 2)), ValueError, "block has 3 sides"),
        (lambda x, s: lw.mean(x, axis=-1, block=2), TypeError, "only one of"),
        (
            lambda x, s: lw.mean(x, axis=-1),
            ValueError,
            r"out has shape \(4, 6\), but the result has shape \(4, 1\)",
        ),
        (lambda x, s: lw.mean(x, block=4), ValueError, r"the result has shape \(4, 2\)"),
        (lambda x, s: x - lw.mean(x, axis=0), ValueError, "is a result only"),
        (lambda x, s: lw.sum(lw.sum(x, axis=0)), ValueError, "is a result only"),
        (lambda x, s: lw.sum(lw.sum(x, axis=-1), block=2), ValueError, "groups that hold its own"),
        (
            lambda x, s: x * lw.per_block(s, block=4),
            ValueError,
            r"s has shape \(4, 6\), but needs \(4, 2\)",
        ),
        (lambda x, s: x * lw.per_block(s * 2, block=4), TypeError, "got a computed value"),
        (
            lambda x, s: lw.per_block(s, 2) * lw.per_block(s, 4),
            ValueError,
            "s is read by blocks of two",
        ),
        (
            lambda x, s: lw.assign(s, lw.per_block(s, 2) * x) or x,
            ValueError,
            "s has one element for each block",
        ),
        (lambda x, s: lw.per_block(s, 2) * lw.per_block(x, 2), ValueError, "no other tensor says"),
        (lambda x, s: x + lw.uniform(0.5), TypeError, "must be an integer"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(body, error, message):
    x, s, out = (np.ones((4, 6), F32) for _ in range(3))
    with pytest.raises(error, match=message):
        lw.kernel(body)(x, s, out=out)
    assert (s == 1).all() and (out == 1).all()


@pytest.mark.parametrize("block", [1, (1, 1)], ids=str)
def test_an_input_for_blocks_of_one_has_its_shape_checked(block):
    with pytest.raises(ValueError, match=r"s has shape \(2, 2\), but needs \(4, 6\)"):
        lw.kernel(lambda x, s: x * lw.per_block(s, block))(np.ones((4, 6)), np.ones((2, 2)))


def test_the_item_that_lacks_an_axis_is_named():
    with pytest.raises(ValueError, match=r"sum: there is no axis -2: x\[1\] has 1 dimensions"):
        lw.sum([np.ones((2, 2)), np.ones(2)], block=(2, 2))


def test_a_group_cannot_be_written_over_the_elements_that_it_is_made_of():
    x = np.ones((4, 8), F32)
    for options, place in ({"axis": -1}, x[:, :1]), ({"block": 2}, x[:, :4]), ({"axis": 0}, x[:1]):
        with pytest.raises(ValueError, match="out overlaps x"):
            lw.sum(x, out=place, **options)
    assert (x == 1).all()
