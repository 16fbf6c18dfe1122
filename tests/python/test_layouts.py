"""Shapes, strides, offsets and aliasing against NumPy, with guard bytes around every buffer."""

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from support import Guarded, assert_same_bits, put

#: One type of each size.
TYPES = [np.int8, ml_dtypes.bfloat16, np.float32, np.int64]


def draw(rng, shape, dtype):
    return np.array(
        rng.integers(0, 2, shape) if dtype is bool else rng.integers(-99, 99, shape)
    ).astype(dtype)


class Placed(Guarded):
    """Dense, in `order` from the outermost dimension, and `offset` past an aligned address."""

    def __init__(self, values, device, rng, order=None, offset=0, backward=()):
        self.shape, self.strides, span = values.shape, [0] * values.ndim, 1
        self.offset = self.GUARD + offset
        for d in reversed(order or range(values.ndim)):
            self.strides[d] = -span if d in backward else span
            self.offset += span * (values.shape[d] - 1) if d in backward else 0
            span *= values.shape[d]
        size = (span + 2 * self.GUARD + offset) * values.itemsize
        self.before = rng.integers(0, 256, size, dtype=np.uint8).view(values.dtype)
        self._view_of(self.before)[...] = values
        self.buffer = put(self.before, device)
        self.tensor = self.buffer.as_strided(self.shape, self.strides, self.offset)


class Where:
    """One call's operands: each a shape, or a shape and the keywords of Placed."""

    def __init__(self, rng, device, dtype, *layouts):
        layouts = [x if x and isinstance(x[-1], dict) else (x, {}) for x in layouts]
        types = [bool, dtype, dtype, dtype]
        self.values = [draw(rng, shape, t) for (shape, _), t in zip(layouts, types, strict=True)]
        self.placed = [
            Placed(x, device, rng, **how) for x, (_, how) in zip(self.values, layouts, strict=True)
        ]
        self.tensors = [x.tensor for x in self.placed]

    def check(self):
        expected = [*self.values[:3], np.where(*self.values[:3])]
        for placed, values in zip(self.placed, expected, strict=True):
            assert_same_bits(placed.read(), values)


def check_where(device, dtype, *layouts):
    call = Where(np.random.default_rng(0), device, dtype, *layouts)
    lw.where(*call.tensors[:3], out=call.tensors[3])
    call.check()


@pytest.mark.parametrize("dtype", TYPES)
def test_dense_at_any_alignment(device, dtype):
    for count in (1, 3, 16, 1023, 8192, 70001):
        for offsets in [(0, 0, 0, 0), (1, 1, 1, 1), (0, 3, 0, 0), (0, 0, 0, 2), (4, 8, 4, 8)]:
            check_where(device, dtype, *[((count,), {"offset": k}) for k in offsets])


@pytest.mark.parametrize("dtype", TYPES)
def test_broadcast_rows_and_columns(device, dtype):
    for inner in (1, 3, 4, 8, 12, 16, 17, 48, 1030):
        whole = (67, inner)
        check_where(device, dtype, whole, (inner,), (67, 1), whole)
    check_where(device, dtype, (67, 48), ((48,), {"offset": 1}), (67, 1), (67, 48))


@pytest.mark.parametrize("inner", [5, 32])
def test_a_mask_of_five_dimensions(device, inner):
    whole = (3, 4, 5, 6, inner)
    check_where(device, np.float32, (3, 1, 5, 1, inner), whole, (), whole)


@pytest.mark.parametrize("dtype", TYPES)
def test_transposed_operands(device, dtype):
    across = {"order": (1, 0)}
    for shape in [(16, 16), (64, 128), (132, 68), (17, 16), (65, 131), (15, 200)]:
        check_where(device, dtype, shape, (shape, across), shape, shape)
    shape = (132, 68)
    check_where(device, dtype, shape, (shape, {**across, "offset": 1}), shape, shape)
    check_where(device, dtype, shape, shape, (68,), (shape, across))


@pytest.mark.parametrize("dtype", TYPES)
def test_channels_first_to_channels_last(device, dtype):
    for shape in [(3, 32, 6, 8), (2, 19, 5, 7)]:
        check_where(device, dtype, shape, shape, shape, (shape, {"order": (0, 2, 3, 1)}))


def test_batch_dimensions_around_a_transposition(device):
    shape = (3, 20, 2, 36)
    check_where(device, np.float32, (20, 1, 1), (shape, {"order": (2, 3, 0, 1)}), shape, shape)


@pytest.mark.parametrize("backward", [(0,), (1,), (0, 1)])
def test_negative_strides(device, backward):
    shape = (40, 72)
    flipped = (shape, {"backward": backward})
    check_where(device, np.float32, shape, flipped, shape, shape)
    check_where(device, np.float32, flipped, flipped, flipped, flipped)
    check_where(device, np.int8, shape, (shape, {"order": (1, 0)}), shape, flipped)


def test_32_dimensions(device):
    whole = (2, 1) * 12 + (1, 1, 1, 1, 1, 1, 1, 3)
    mask = (2, 1, 1, 1) * 6 + (1,) * 8
    check_where(device, np.int8, mask, (whole, {"order": range(31, -1, -1)}), (3,), whole)


@pytest.mark.parametrize("copies", [1, 60])
def test_a_list_mixes_layouts_and_types(device, copies):
    rng, shape, across = np.random.default_rng(1), (20, 36), {"order": (1, 0)}
    mixed = [
        (np.float32, shape, shape, shape, shape),
        (np.float32, shape, (shape, across), (36,), (shape, {"offset": 1})),
        (np.int8, (5,), ((5,), {"backward": (0,)}), (), (5,)),
        (np.float32, (0,), (0,), (0,), (0,)),
        (np.float32, (2, 1, 4), (3, 1), (4,), (2, 3, 4)),
    ]
    tiled = [(np.float32, s, (s, across), s, s) for s in [(20, 36), (100, 72), (16, 16)]]
    for rows in (mixed, tiled):
        calls = [Where(rng, device, *row) for row in rows * copies]
        lists = [[call.tensors[k] for call in calls] for k in range(4)]
        lw.where(*lists[:3], out=lists[3])
        for call in calls:
            call.check()


@pytest.mark.parametrize("seed", range(60))
def test_random_layouts_and_aliases(device, seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(0, 6)
    sizes = [1, 2, 3, 4, 5, 8] if rank > 3 else [0, 1, 2, 4, 7, 16, 16, 20, 33, 48]
    shape = tuple(int(n) for n in rng.choice(sizes, rank))
    dtype = TYPES[seed % 4]

    def part():
        return tuple(n if rng.random() < 0.7 else 1 for n in shape)[rng.integers(0, 2) :]

    function, reference, types = [
        (lw.where, np.where, [bool, dtype, dtype]),
        (lw.clamp, lambda x, low, high: np.minimum(np.maximum(x, low), high), [dtype] * 3),
        (lw.abs, np.abs, [dtype]),
    ][seed % 3]
    whole = int(rng.integers(types[0] is bool, len(types)))
    values = [draw(rng, shape if k == whole else part(), t) for k, t in enumerate(types)]
    inputs = [Guarded(x, device, rng, dense=rng.random() < 0.3) for x in values]
    expected = reference(*values)

    way = rng.choice(["new", "out", "alias"])
    out = inputs[whole] if way == "alias" else Guarded(draw(rng, shape, dtype), device, rng)
    found = function(*(x.tensor for x in inputs), out=None if way == "new" else out.tensor)
    assert_same_bits(found if way == "new" else out.read(), expected)
    for placed, before in zip(inputs, values, strict=True):
        assert_same_bits(placed.read(), expected if placed is out else before)


def test_interleaved_views_share_no_element(device):
    x = put(np.array([-1, 0, 2, 0, -3, 0], np.float32), device)
    lw.abs(x.as_strided((3,), (2,)), out=x.as_strided((3,), (2,), 1))
    assert x.numpy().tolist() == [-1, 1, 2, 2, -3, 3]


def test_a_new_result_takes_the_layout_of_its_input(device):
    x = put(np.ones((2, 3, 4), np.float32).transpose(1, 2, 0), device)
    assert lw.relu(x).strides == x.strides
