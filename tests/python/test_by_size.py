"""Kernels that match tensors by size, and a flag that a call both reads and raises."""

import itertools
import pickle

import cloudpickle
import numpy as np
import pytest
import torch

import lanewise as lw
import lanewise.torch as lt
from support import put


@lw.kernel(by_size=True)
def axpy(x, y, *, a=10):
    return a * x + y


@lw.kernel(by_size=True)
def centred(x, y):
    return x - lw.mean(y, axis=-1)


def count(*shape, order=None):
    """0, 1, 2 and so on in memory. `order` has the axes from the outermost."""
    x = torch.empty_permuted(shape, order or tuple(range(len(shape))))
    memory(x).copy_(torch.arange(x.numel()))
    return x


def memory(x):
    return x.as_strided((x.numel(),), (1,))


def channels_last():
    return count(2, 3, 2, 2, order=(0, 2, 3, 1))


def test_other_shapes_are_matched_in_memory_order(torch_device):
    makers = channels_last, lambda: count(24), lambda: count(4, 1, 6, order=(2, 1, 0))
    for _ in range(2):  # the second round finds kept plans
        for make in itertools.product(makers, repeat=3):
            x, y, out = (each().to(torch_device) for each in make)
            assert axpy(x, y, out=out) is out
            assert memory(out).tolist() == list(range(0, 24 * 11, 11))
            new = axpy(x, y)
            assert new.shape == x.shape and torch.equal(new, x * 11)


def test_one_shape_is_matched_by_index(torch_device):
    x, y = channels_last().to(torch_device), count(2, 3, 2, 4).to(torch_device)[..., ::2]
    assert torch.equal(axpy(x, y), 10 * x + y)


def test_a_vector_may_be_the_place_of_its_own_view(torch_device):
    x = channels_last().to(torch_device)
    axpy(x, 1, out=memory(x))
    assert memory(x).tolist() == list(range(1, 241, 10))


def test_assignments_totals_and_mixed_lists(device):
    @lw.kernel(by_size=True)
    def add_to(x, y):
        lw.assign(y, x + y)
        return lw.sum(x * y), lw.sum(x, per_tensor=True)

    x = [np.float32([[1], [2]]), np.float16(3).reshape(()), np.ones((0, 3), np.float32)]
    y = [np.float32([[4, 5]]), np.float32([6]), np.ones(0, np.float32)]
    x, y = ([put(each, device) for each in tensors] for tensors in (x, y))
    out = put(np.float32([0]), device), put(np.zeros(3, np.float32), device)
    add_to(x, y, out=out)
    found = [np.asarray(each).tolist() for each in (*y, *out)]
    assert found == [[[5, 7]], [9], [], [32], [3, 3, 0]]


def test_the_dtype_does_not_depend_on_the_shapes():
    assert axpy(torch.tensor(1.0), torch.ones(1, dtype=torch.float16)).dtype == torch.float32


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (count(24), count(1), "y has 1 elements, but x has 24"),
        (count(2, 12), count(12), "y has 12 elements, but x has 24"),
        (count(23), count(23), "out has 24 elements, but x has 23"),
        (count(24), count(2, 13)[:, 1:], "y has gaps"),
        (count(24), count(12).expand(2, 12), "y has gaps, repeats"),
        (np.ones((2, 12), np.float32)[::-1], count(24), "x has gaps, repeats or runs backward"),
        (lw.cast(count(2, 12), "float4_e2m1fn"), count(24), "x is packed"),
        # The vector could follow either.
        (channels_last(), count(2, 3, 2, 2), r"y has strides \(12, 4, 2, 1\), but x has strides"),
        (count(4, 6, order=(1, 0)), count(1, 4, 6), "y has strides .* must have one shape"),
    ],
)
def test_what_could_be_matched_wrongly_is_refused(x, y, message):
    out = torch.zeros(24)
    with pytest.raises(ValueError, match="axpy: " + message):
        axpy(x, y, out=out)
    assert not out.any()


def test_rows_need_one_shape():
    x = count(2, 4)
    assert torch.equal(centred(x, x), x - x.mean(-1, keepdim=True))
    for y in count(4, 2), count(4):
        with pytest.raises(ValueError, match=r"centred: y has shape .* axes or blocks needs one"):
            centred(x, y)
    with pytest.raises(ValueError, match=r"out has shape \(8,\), but the result has"):
        centred(x, x, out=count(8))


def test_gradients_need_one_shape():
    x, y = channels_last().requires_grad_(), count(2, 3, 2, 2).requires_grad_()
    axpy(x, y).backward(y.detach())
    assert torch.equal(x.grad, 10 * y) and torch.equal(y.grad, y)
    with pytest.raises(ValueError, match=r"axpy: y\[1\] has shape \(24,\), .* gradients need one"):
        axpy([x, x], [y, count(24)])


def test_it_compiles_whole():
    plain = lw.kernel(lambda x, y: x - y)

    def function(x, y, out):
        lt.multi_tensor_applier(plain, None, [[x], [y], [out]])
        return axpy(x, y)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in count(6, 1), count(3, 4, order=(1, 0)), count(5, 7, order=(1, 0)):
        out = torch.ones(x.numel())
        assert torch.equal(compiled(x, count(x.numel()), out), 11 * x)
        assert not out.any()


def test_a_pickle_keeps_the_option():
    sent = cloudpickle.dumps(lw.kernel(lambda x, y: x + y, by_size=True))
    assert pickle.loads(sent)(count(2, 1), count(2)).tolist() == [[0], [2]]


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.bool_])
def test_a_raised_flag_skips_the_next_call_but_not_its_own(device, dtype):
    @lw.kernel
    def double(x, *, flag):
        lw.raise_if(x < 0, flag)
        return 2 * x

    # Two dtypes take two launches, and the first one raises the flag.
    x = [put(np.full(70000, -1, np.float32), device), put(np.ones(3, np.float16), device)]
    flag, other = (put(np.zeros(1, dtype), device) for _ in range(2))
    for skip_if, factor in (flag, 2), (flag, 2), (other, 4), (flag, 4):
        double(x, flag=flag, out=x, skip_if=skip_if)
        assert (np.asarray(x[0]) == -factor).all() and (np.asarray(x[1]) == factor).all()
        assert (np.asarray(flag), np.asarray(other)) == (1, 0)


def test_another_kernel_cannot_make_it_broadcast():
    inner = lw.kernel(lambda x, y: x + y, by_size=True)
    outer = lw.kernel(lambda x, y: inner(x, y))
    with pytest.raises(TypeError, match="cannot do inside another kernel"):
        outer(torch.ones(4, 1), torch.ones(4))
