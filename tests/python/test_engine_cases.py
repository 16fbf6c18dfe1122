"""Small inputs on the seams between signatures, stages and gradients, with their right results."""

import inspect

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lanewise as lw
import lanewise.torch as lt
from gradients import leaf
from support import put, scalar

F32 = np.float32


def numbers(results):
    return [np.asarray(x.numpy()).tolist() for x in results]


def test_totals_that_only_some_items_can_merge_stay_apart(device):
    @lw.kernel
    def by_flags(x, *, a, b):
        return lw.sum(x * 2 if a else x), lw.sum(x * 2 if b else x), lw.sum(x)

    @lw.kernel
    def by_types(x, y):
        wide = x if y is None else x + y
        return lw.sum(lw.cast(x, "bfloat16")), lw.amax(wide), lw.sum(x), lw.amax(x)

    xs = [put(F32([1, 1]), device), put(F32([10, 10]), device)]
    assert numbers(by_flags(xs, a=[True, False], b=[False, True])) == [24, 42, 22]
    xs = [put(np.array([1], ml_dtypes.bfloat16), device), put(F32([257]), device)]
    assert numbers(by_types(xs, [None, xs[1]])) == [257, 514, 258, 257]


def test_items_must_agree_on_what_follows_a_total(device):
    xs = [put(F32([1, 1]), device)] * 2
    for body in (
        lambda x, *, a: lw.sum(x) * 2 if a else lw.sum(x),
        lambda x, *, a: x / lw.sum(x) if a else x,
    ):
        with pytest.raises(TypeError, match=r"x\[1\] gives other kinds of results or totals"):
            lw.kernel(body)(xs, a=[True, False])


def test_an_item_adds_to_a_total_that_it_uses_in_another_round(device):
    @lw.kernel
    def kernel(x, *, a):
        first = lw.sum(x)
        return x / first, lw.sum(x * first if a else x)

    ys, total = kernel([put(F32([1]), device), put(F32([3]), device)], a=[False, True])
    assert numbers([*ys, total]) == [[0.25], [0.75], 13]


def test_items_that_choose_between_totals_get_whole_ones(torch_device):
    @lw.kernel
    def choose(x, *, first):
        a, b = lw.sum(x), lw.sum(x * x)
        return x * (a if first else b)

    xs = [torch.tensor(x, device=torch_device, requires_grad=True) for x in ([1.0, 2], [3.0, 4])]
    ys = choose(xs, first=[True, False])
    assert [y.tolist() for y in ys] == [[10, 20], [90, 120]]
    with pytest.raises(TypeError, match=r"x\[1\] gives other kinds of results or totals"):
        sum(ys).sum().backward()


def test_a_total_of_empty_lists(device):
    out = tuple(scalar(7, device) for _ in range(3))

    @lw.kernel
    def totals(x, *, s, step):
        lw.assign(step, step + 1)
        return lw.sum(x * s), lw.sum(x) + step, lw.amax(lw.sum(x, axis=-1))

    totals([], s=[], step=scalar(5, device), out=out)
    assert numbers(out) == [0, 5, -np.inf]


def test_an_empty_list_takes_no_total(device):
    @lw.kernel
    def kernel(x, *, each, flags):
        lw.assign(each, lw.sum(x) + 1)
        lw.raise_if(lw.sum(x) == 0, flags)
        return lw.sum(x)

    assert numbers([kernel([], each=[], flags=[], out=scalar(7, device))]) == [0]


def test_every_stage_reads_a_scalar_as_it_was(device):
    @lw.kernel
    def raised(x, *, flag):
        lw.raise_if(lw.sum(x, True) > 0, flag)
        return lw.sum(x) + flag

    @lw.kernel
    def assigned(x, *, each):
        lw.assign(each, lw.sum(x, True))
        return x / lw.sum(x) + each, lw.sum(x) + each

    x = put(F32([1, 3]), device)
    flag, each = scalar(0, device), scalar(10, device)
    assert numbers([raised(x, flag=flag), flag]) == [4, 1]
    assert numbers([*assigned(x, each=each), each]) == [[10.25, 10.75], 14, 4]


def test_an_item_reads_a_flag_as_it_was_before_another_raised_it(device):
    @lw.kernel
    def kernel(x, *, flag, raises):
        if raises:
            lw.raise_if(x > 0, flag)
        return x if raises else x + flag

    flag, x = scalar(0, device), put(F32([1]), device)
    assert numbers([*kernel([x, x], flag=flag, raises=[True, False]), flag]) == [[1], [1], 1]


def test_a_shared_gradient_is_summed_before_it_is_rounded(torch_device):
    add = lw.kernel(lambda x, bias: x + bias)
    x = torch.zeros(65536, 2, device=torch_device)
    bias = torch.zeros(2, dtype=torch.float16, device=torch_device, requires_grad=True)
    [found] = torch.autograd.grad(add(x, bias), bias, torch.full_like(x, 1e-8))
    assert torch.equal(found, torch.full_like(bias, 65536e-8))

    for shape in (2,), (1,), ():
        bias = torch.zeros(shape, dtype=torch.bfloat16, device=torch_device, requires_grad=True)
        ys = add([x[0].bfloat16()] * 1000, bias)
        [found] = torch.autograd.grad(ys, bias, [torch.ones_like(ys[0])] * 1000)
        assert torch.equal(found, torch.full_like(bias, 2000 // bias.numel()))


@pytest.mark.parametrize("shape", [(1,), (1, 2)])
@pytest.mark.parametrize("kind", ["scalar", "0-d", "broadcast"])
def test_an_unused_item_adds_nothing_to_a_shared_gradient(torch_device, kind, shape):
    xs = [torch.full(shape, value, device=torch_device, requires_grad=True) for value in (2.0, 0.0)]
    gain = torch.ones(
        shape[-1] if kind == "broadcast" else (), device=torch_device, requires_grad=True
    )
    body = (
        (lambda x, *, gain: lw.log(x) * gain)
        if kind == "scalar"
        else lambda x, gain: lw.log(x) * gain
    )
    lw.kernel(body)(xs, gain=gain)[0].sum().backward()
    assert_close(gain.grad.sum().item(), shape[-1] * np.log(2).item(), rtol=1e-6, atol=0)
    assert xs[1].grad is None


@pytest.mark.parametrize("by_rows", [False, True])
def test_noise_is_the_forwards_whatever_a_hook_does_to_saved_tensors(torch_device, by_rows):
    @lw.kernel
    def dropout(x, *, seed):
        return lw.where(lw.random_bits(seed) % 2 == 0, x * x, 0) * (
            lw.amax(lw.detach(x), axis=-1) if by_rows else 1
        )

    x = torch.ones(9, 8, device=torch_device).T.requires_grad_()
    for hooks in (
        torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x),
        torch.autograd.graph.save_on_cpu(pin_memory=True),
    ):
        with hooks:
            y = dropout(x, seed=1)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_a_body_runs_once_for_every_kind_of_call(torch_device):
    gain = 2
    kernel = lw.kernel(lambda x: x * gain)
    x = torch.ones(3, device=torch_device)
    kernel(x, out=torch.empty_like(x, dtype=torch.float64), skip_if=x[0] - 1)
    gain = 1
    assert kernel([x])[0].tolist() == [2] * 3
    y = kernel(x.requires_grad_())
    assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [2] * 3


def test_a_body_reads_its_globals_anew_for_other_dtypes(torch_device):
    """The rule of docs/kernels.md."""
    inner = lw.kernel(lambda x: x * 2)
    outer = lw.kernel(lambda x: inner(x))
    x = torch.ones(1, device=torch_device)
    assert outer(x) == 2
    inner = lw.kernel(lambda x: x * 3)
    assert (outer(x), outer(x.double())) == (2, 3)


def test_a_body_can_branch_on_pytorchs_dtypes(torch_device):
    kernel = lw.kernel(lambda x: x + 2 * (x.dtype == torch.bfloat16) + 4 * (x.dtype == "bfloat16"))
    x = torch.ones(1, device=torch_device)
    assert (kernel(x.bfloat16()).item(), kernel(x).item()) == (7, 1)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda a: a, r"x\[0\] overlaps x\[1\]"),
        (lambda a: a[1:], "overlaps"),
        (lambda a: (a[:1] * 1).expand(3), r"x\[1\] overlaps itself"),
        (lambda a: (a * 1).chunk(2)[0], r"x\[1\] is a view that autograd cannot follow"),
        (
            lambda a: torch.inference_mode()(torch.ones_like)(a.detach()),
            r"x\[1\] was made in inference",
        ),
    ],
)
@pytest.mark.parametrize("twin", ["relu_", "sigmoid_"])
def test_a_twin_under_autograd_refuses_before_it_writes(torch_device, twin, second, message):
    a = torch.tensor([-1.0, 2], device=torch_device, requires_grad=True) * 1
    with pytest.raises(ValueError, match=f"{twin}: {message}" if "[" in message else message):
        getattr(lw, twin)([a, second(a)])
    assert a.tolist() == [-1, 2]


@pytest.mark.parametrize("count", [63, 64])
def test_a_kernel_of_the_most_parameters_has_gradients(torch_device, count):
    def body(*xs):
        return sum(k * x * x for k, x in enumerate(xs))

    body.__signature__ = inspect.Signature(
        [inspect.Parameter(f"x{k}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for k in range(count)]
    )
    xs = [leaf(2, torch_device, seed=k) for k in range(count)]
    first = torch.autograd.grad(lw.kernel(body)(*xs).sum(), xs, create_graph=True)
    assert_close(first, [2 * k * x for k, x in enumerate(xs)])
    assert torch.autograd.grad(sum(first).sum(), xs)[-1].tolist() == [2 * (count - 1)] * 2


def test_gradients_that_pytorch_itself_makes(torch_device):
    x = leaf((3, 2), torch_device)
    torch.sgn(lw.exp(x)).sum().backward()
    assert x.grad.tolist() == [[0, 0]] * 3

    def picked(exp):
        rows = torch.nn.functional.embedding(
            torch.tensor([2, 2], device=torch_device), exp(x), sparse=True
        )
        return torch.autograd.grad(rows.sum(), x)[0].to_dense()

    assert_close(picked(lw.exp), picked(torch.exp))


def test_a_step_on_a_gradient_that_is_a_bare_zero(torch_device):
    def stepped(make, **options):
        p = torch.ones(3, device=torch_device, requires_grad=True)
        optimizer = make([p], lr=0.1, weight_decay=0.5, **options)
        for _ in range(2):
            [p.grad] = torch.autograd.grad(torch.sgn(p).sum(), p)
            assert p.grad._is_zerotensor()
            optimizer.step()
        return p

    assert_close(
        stepped(lt.AdamW, max_grad_norm=1.0), torch.full((3,), 0.95**2, device=torch_device)
    )


def test_a_kernel_that_is_too_large_for_its_back_end_writes_nothing():
    @lw.kernel
    def large(x, *, count):
        lw.assign(count, count + 1)
        for k in range(2500):
            x = lw.cast(lw.cast(x + k, "float16", "stochastic"), "float64")
        return x

    count = np.zeros((), F32)
    with pytest.raises(ValueError, match=r"large: .* at most 65536"):
        large(np.ones(3), count=count)
    assert count == 0
