"""Host tensors at any byte address, as the weights that are mapped from a checkpoint can be."""

import numpy as np
import pytest
import torch

import lanewise as lw
import lanewise.torch as lt
from support import assert_same_bits

GUARD = 0xA5


def shifted(values, offset):
    """A copy of `values` that starts `offset` bytes into its memory, and that memory."""
    memory = np.full(offset + values.nbytes + 8, GUARD, np.uint8)
    copy = memory[offset:-8].view(values.dtype)
    copy[:] = values
    assert not copy.flags.aligned
    return copy, memory


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("stride", [1, 3, -1])
@pytest.mark.parametrize("count", [1, 4096, 5001])
def test_elements_are_read_and_written(dtype, stride, count):
    expected = np.random.default_rng(0).standard_normal(count).astype(dtype)
    grad, memory = shifted(expected, 3)
    assert_same_bits(lw.norm(grad[::stride]), lw.norm(expected[::stride]))
    lw.unscale_(grad[::stride], np.zeros((), "float32"), 2.0)
    expected[::stride] *= 2
    assert_same_bits(grad.copy(), expected)
    assert {*memory[:3], *memory[-8:]} == {GUARD}


def test_parameters_are_stepped_in_place():
    values = np.random.default_rng(0).standard_normal(5000).astype("float32")
    unaligned, _ = shifted(values, 1)
    expected = torch.nn.Parameter(torch.tensor(values))
    param = torch.nn.Parameter(torch.from_numpy(unaligned))
    param.grad = expected.grad = torch.linspace(-1, 1, len(values))
    for optimizer in lt.AdamW([param], lr=0.1), torch.optim.AdamW([expected], lr=0.1):
        optimizer.step()
        optimizer.step()
    torch.testing.assert_close(torch.tensor(unaligned.copy()), expected.detach())


def test_a_flag_must_be_aligned():
    found_inf, _ = shifted(np.zeros(1, "float32"), 1)
    grad = np.ones(4, "float32")
    with pytest.raises(ValueError, match="unscale_: found_inf is not aligned"):
        lw.unscale_(grad, found_inf, 2.0)
    assert grad.tolist() == [1] * 4
