import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from formulas import FLOATS, INTEGERS
from support import assert_same_bits, put


@pytest.mark.parametrize("dtype", [np.bool_, *INTEGERS, *FLOATS])
def test_every_dtype_keeps_its_bits(device, dtype):
    rng = np.random.default_rng(0)
    limit = 2 if dtype == np.bool_ else 256
    a, b = rng.integers(0, limit, (2, 999 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    condition = rng.random(999) < 0.5
    found = lw.where(*(put(x, device) for x in (condition, a, b))).numpy()
    assert found.dtype == dtype
    assert found.tobytes() == np.where(condition, a, b).tobytes()


@pytest.mark.parametrize(
    ("shapes", "result"),
    [
        ([(10, 10), (2, 10, 10), (10, 10)], (2, 10, 10)),
        ([(3, 1, 1), (4, 1), (5,)], (3, 4, 5)),
        ([(), (), ()], ()),
        ([(0, 1), (1, 3), ()], (0, 3)),
    ],
)
def test_all_three_broadcast(device, shapes, result):
    rng = np.random.default_rng(1)
    condition, a, b = (rng.standard_normal(shape, np.float32) for shape in shapes)
    found = lw.where(put(condition > 0, device), put(a, device), put(b, device))
    assert found.shape == result
    assert_same_bits(found, np.where(condition > 0, a, b))


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        (1.5, -2, np.float32),
        (2**53 + 1, -2, np.int64),
        (True, False, np.bool_),
        (np.array([3, 4], np.float16), -np.inf, np.float16),
        (0.5, np.array([3, 4], np.int64), np.float32),
        (255, np.array([3, 4], np.uint8), np.uint8),
        (np.array([3, 4], np.int8), np.array([200, 201], np.uint8), np.int16),
        (np.array([3, 4], np.float16), np.array([5, 6], ml_dtypes.bfloat16), np.float32),
        (np.array([3, 4], np.float16), np.array(5, np.float64), np.float16),
    ],
)
def test_numbers_and_promotion(device, a, b, dtype):
    given = [put(x, device) if isinstance(x, np.ndarray) else x for x in (a, b)]
    found = lw.where(put(np.array([True, False]), device), *given)
    assert_same_bits(found, np.array([np.ravel(a)[0], np.ravel(b)[-1]]).astype(dtype))


def test_any_byte_but_zero_is_true(device):
    condition = put(np.array([0, 1, 2, 128], np.uint8).view(bool), device)
    assert lw.where(condition, 1, 0).numpy().tolist() == [0, 1, 1, 1]


def test_a_zero_dimensional_cpu_condition_serves_on_any_device(device):
    a = put(np.array([1, 2], np.float32), device)
    for condition in (np.array(False), False):
        assert np.asarray(lw.where(condition, a, 7)).tolist() == [7, 7]


def test_it_traces(device):
    @lw.kernel
    def step(x, *, height):
        return lw.where(x > 0, height, 0)

    assert step(put(np.array([-1, 1], np.float32), device), height=2.5).numpy().tolist() == [0, 2.5]


def test_bad_calls_are_refused_and_write_nothing(device):
    values = np.arange(6, dtype=np.uint8).reshape(2, 3)
    mask, a, out = put(values > 2, device), put(values, device), put(values, device)
    row = out.as_strided((3,), (1,))
    for arguments, error, message in [
        ((a, a, a), TypeError, "where: condition has dtype uint8"),
        ((mask, a, a.as_strided((2,), (1,))), ValueError, r"where: b has shape \(2,\), but"),
        ((mask, a, -1), ValueError, "where: b is -1, but must fit uint8"),
        ((mask, a, 0.5), TypeError, "where: out has dtype uint8"),
        ((mask, row, a), ValueError, "where: out overlaps a"),
        ((mask, "one", a), TypeError, "where: a is a str"),
    ]:
        with pytest.raises(error, match=message):
            lw.where(*arguments, out=out)
        assert_same_bits(out, values)
