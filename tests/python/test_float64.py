"""float64 on every device, and on one that has no arithmetic for it."""

import numpy as np
import pytest

import lanewise as lw
from support import assert_same_bits, has_float64, put

MAGNITUDES = np.array([0, 5e-324, 2e-308, 1, 1 + 2**-52, 1e308, np.inf, np.nan])
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES])


def test_comparisons_and_signs_need_no_arithmetic(device):
    def formulas(a, b):
        return a == b, a != b, a < b, a <= b, a > b, a >= b, -a, abs(a)

    a, b = np.meshgrid(VALUES, VALUES)
    found = lw.kernel(formulas)(put(a, device), put(b, device))
    for result, expected in zip(found, formulas(a, b), strict=True):
        assert_same_bits(result.numpy(), expected)


@pytest.fixture
def narrow(device):
    if has_float64(device):
        pytest.skip("needs a device without float64")
    return device


def test_arithmetic_is_refused_by_name(narrow):
    tensors = [put(np.ones(3, dtype), narrow) for dtype in (np.float32, np.float64)]
    with pytest.raises(TypeError) as refusal:
        lw.gelu_(tensors)
    assert str(refusal.value) == f"gelu_: x[1] is float64, but {narrow} has no float64 arithmetic"
    assert [tensor.numpy().tolist() for tensor in tensors] == [[1, 1, 1]] * 2


def test_so_is_arithmetic_inside_a_kernel(narrow):
    @lw.kernel
    def third(x):
        return lw.cast(lw.cast(x, "float64") / 3, "float32")

    with pytest.raises(TypeError, match=f"third: computes in float64, but {narrow} has no"):
        third(put(np.ones(3, np.float32), narrow))
