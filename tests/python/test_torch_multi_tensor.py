"""multi_tensor_applier and its operations."""

import math

import pytest
import torch

import lanewise as lw
import lanewise.torch as lt
from lanewise.torch import multi_tensor_applier
from torch_support import assert_identical, parameters, set_gradients


def flag_on(device, value=0):
    return torch.full((1,), value, dtype=torch.int32, device=device)


def test_scale_casts_and_flags(torch_device):
    x, flag = parameters(torch_device, torch.float16), flag_on(torch_device)
    out = [torch.nn.Parameter(torch.empty_like(each, dtype=torch.float32)) for each in x]
    multi_tensor_applier(lt.multi_tensor_scale, flag, [x, out], 0.3)
    assert_identical([each.data for each in out], [each.float() * 0.3 for each in x])
    assert flag.item() == 0
    x[-1][-1] = math.inf
    multi_tensor_applier(lt.multi_tensor_scale, flag, [x, x], 0.5)
    assert flag.item() == 1


@pytest.mark.parametrize(("checked", "flagged"), [(-1, 1), (0, 0), (1, 1)])
def test_axpby_checks_what_it_is_told_to(torch_device, checked, flagged):
    x, y, out = (torch.tensor(v, device=torch_device) for v in ([1.0, 2], [3, math.inf], [0.0, 0]))
    flag = flag_on(torch_device)
    multi_tensor_applier(lt.multi_tensor_axpby, flag, [[x], [y], [out]], 2, -1, checked)
    assert (out.tolist(), flag.item()) == ([-1, -math.inf], flagged)


def test_l2norm(torch_device):
    x = [torch.tensor(v, device=torch_device) for v in ([3.0, 4], [12.0])]
    flag = flag_on(torch_device)
    for lists, per_tensor, expected in [
        ([x], True, [[13], [5, 12]]),
        ([x], False, [[13], []]),
        ([[]], True, [[0], []]),
    ]:
        norms = multi_tensor_applier(lt.multi_tensor_l2norm, flag, lists, per_tensor)
        assert ([norm.tolist() for norm in norms], flag.item()) == (expected, 0)
    x[1][0] = math.nan
    multi_tensor_applier(lt.multi_tensor_l2norm, flag, [x], False)
    assert flag.item() == 1


@pytest.mark.parametrize(("mode", "kind"), [(0, torch.optim.Adam), (1, torch.optim.AdamW)])
def test_adam(torch_device, mode, kind):
    params, expected = parameters(torch_device), parameters(torch_device)
    reference = kind(expected, 0.1, (0.8, 0.9), 1e-3, 0.2)
    moments = [[param.new_zeros(param.numel()) for param in params] for _ in range(2)]
    for step in range(1, 5):
        set_gradients(expected, step)
        reference.step()
        lists = [[param.grad for param in expected], params, *moments]
        for skips in 1, 0:
            arguments = 0.1, 0.8, 0.9, 1e-3, step, mode, 1, 0.2
            flag = flag_on(torch_device, skips)
            multi_tensor_applier(lt.multi_tensor_adam, flag, lists, *arguments)
    torch.testing.assert_close(params, expected)


@lw.kernel
def axpy(x, y, *, a):
    return a * x + y


def test_a_kernel_takes_dense_tensors_of_one_size(torch_device):
    def count(*shape):
        return torch.arange(6.0, device=torch_device).view(shape)

    x = [count(2, 3), count(3, 2).t(), count(3, 2).t()]
    y = [count(6), count(6, 1), count(2, 3)]
    multi_tensor_applier(axpy, flag_on(torch_device, 1), [x, y, y], 10)
    multi_tensor_applier(axpy, flag_on(torch_device), [x, y, y], 10)
    by_memory, by_index = [0, 11, 22, 33, 44, 55], [0, 21, 42, 13, 34, 55]
    assert [each.flatten().tolist() for each in y] == [by_memory, by_memory, by_index]
    assert multi_tensor_applier(axpy, None, [x[:1], x[:1]], a=1)[0].tolist()[1] == [6, 8, 10]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: [[x]], "tensor_lists has 1 lists, but needs 2"),
        (lambda x: [[x], [x, x]], r"tensor_lists\[1\] has 2 tensors, but tensor_lists\[0\] has 1"),
        (lambda x: [[x, torch.ones(1)], [x, x]], r"tensor_lists\[1\]\[1\] has 6 elements, but"),
        (lambda x: [[torch.ones(2, 4)[:, :3]], [x]], r"tensor_lists\[0\]\[0\] has gaps"),
    ],
)
def test_bad_lists_are_named_and_nothing_is_written(make, message):
    x = torch.ones(6)
    with pytest.raises(ValueError, match="multi_tensor_scale: " + message):
        multi_tensor_applier(lt.multi_tensor_scale, None, make(x), 2)
    assert x.tolist() == [1] * 6


@pytest.mark.parametrize(
    ("op", "count", "arguments"),
    [
        (lt.multi_tensor_axpby, 3, (1, 1, -1)),
        (lt.multi_tensor_adam, 4, (0.1, 0.8, 0.9, 1e-3, 1, 0, 1, 0.2)),
        (axpy, 3, (2,)),
        (lw.kernel(lambda x: (x + 1, x + 2)), 3, ()),
    ],
)
def test_each_list_is_named_by_its_place(op, count, arguments):
    for k in range(count):
        lists = [[torch.ones(6), torch.ones(6)] for _ in range(count)]
        place = rf"tensor_lists\[{k}\]\[1\]"
        for bad, message in (
            (torch.ones(5), rf"{place} has 5 elements, but tensor_lists|but {place} has 5$"),
            (torch.ones(2, 4)[:, :3], f"^{op.__name__}: {place} has gaps"),
        ):
            lists[k][1] = bad
            with pytest.raises(ValueError, match=message):
                multi_tensor_applier(op, None, lists, *arguments)


@pytest.mark.parametrize("set_grad_none", [True, False])
def test_fused_adam_clears_gradients_as_told(set_grad_none):
    param = torch.ones(2)
    param.grad = torch.ones(2)
    lt.FusedAdam([param], set_grad_none=set_grad_none).zero_grad()
    assert param.grad is None if set_grad_none else param.grad.tolist() == [0, 0]


def test_a_result_of_tensors_that_differ_in_shape_is_flat(torch_device):
    x = torch.arange(6.0, device=torch_device)
    add = lw.kernel(lambda a, b: a + b)
    lists = [[x.view(3, 2).T, x.view(2, 3)], [x, x.view(2, 3)]]
    assert_identical(multi_tensor_applier(add, None, lists), [2 * x, 2 * x.view(2, 3)])


def test_a_gap_in_a_list_is_named():
    x = torch.ones(3)
    with pytest.raises(TypeError, match=r"multi_tensor_scale: tensor_lists\[0\]\[1\] is None"):
        lt.multi_tensor_applier(lt.multi_tensor_scale, None, [[x, None], [x + 1, x + 1]], 2.0)
