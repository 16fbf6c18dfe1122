"""More than 2^31 elements. Each test needs 9 GB on its device, so they run where that is free."""

import os

import numpy as np
import pytest

import lanewise as lw
from support import is_on_the_host, put

SIDE = 2**16 + 16
COUNT = SIDE * SIDE


def room(device, dtype, *shapes):
    free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    is_small = free < 4 * COUNT or lw.get_num_threads() < 8
    if is_small and (device == "cpu" or is_on_the_host(device)):
        pytest.skip("needs 17 GB of free memory and 8 threads")
    try:
        return [lw.empty(shape, dtype, device) for shape in shapes]
    except MemoryError:
        pytest.skip("needs 9 GB on the device")


@lw.kernel
def count_differences(x, mask, row, column):
    return lw.sum(x != lw.where(mask, row, column))


def read(x, start, count):
    """Some elements of a dense tensor, without a copy of the rest."""
    return x.as_strided((count,), (1,), start).numpy()


def test_broadcast_dense_and_transposed(device):
    first, second = room(device, "int8", (SIDE, SIDE), (SIDE, SIDE))
    rng = np.random.default_rng(0)
    mask = rng.random(SIDE) < 0.5
    row, column = rng.integers(-127, 128, (2, SIDE), np.int8)
    # Around 2^31 and 2^32 elements, and both ends.
    lines = [0, 2**31 // SIDE, 2**32 // SIDE, SIDE - 1]

    operands = [put(x, device) for x in (mask, row, column[:, None])]
    lw.where(*operands, out=first)
    for i in lines:
        np.testing.assert_array_equal(read(first, i * SIDE, SIDE), np.where(mask, row, column[i]))

    lw.abs_(first)
    for i in lines:
        expected = abs(np.where(mask, row, column[i]))
        np.testing.assert_array_equal(read(first, i * SIDE, SIDE), expected)
    operands = [put(x, device) for x in (mask, abs(row), abs(column)[:, None])]
    assert count_differences(first, *operands).numpy() == 0

    if device != "cpu":  # there a transposition of this size takes minutes
        lw.abs(first.as_strided((SIDE, SIDE), (1, SIDE)), out=second)
        for i in lines:
            expected = abs(np.where(mask[i], row[i], column))
            np.testing.assert_array_equal(read(second, i * SIDE, SIDE), expected)


def test_the_halves_of_rows_beyond_32_bit_offsets(device):
    rows, width = 80000, 36864
    joint, out = room(device, "float16", (rows, width), (rows, width // 2))
    rng = np.random.default_rng(0)
    row, column = (
        np.float16(rng.normal(size=width)),
        np.float16(2.0 ** rng.integers(0, 3, (rows, 1))),
    )
    lw.kernel(lambda a, b: a * b)(put(row, device), put(column, device), out=joint)
    lw.swiglu(joint, out=out)
    for i in 0, 2**31 // width, 2**31 // width + 1, rows - 1:
        gate, up = np.split(np.float64(row * column[i]), 2)
        found = read(out, i * (width // 2), width // 2)
        np.testing.assert_allclose(found, gate / (1 + np.exp(-gate)) * up, 2**-10, 2**-24)
