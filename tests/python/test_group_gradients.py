"""Gradients through rows, blocks, columns and totals, against PyTorch's in float64."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import lanewise as lw
from gradients import assert_same_gradients, flat, leaf
from groups import column_sum

F64 = torch.float64


@lw.kernel
def rms_norm(x, weight, *, eps=1e-6):
    return x * lw.rsqrt(lw.mean(x * x, axis=-1) + eps) * weight


@lw.kernel
def layer_norm(x, weight, bias):
    centred = x - lw.mean(x, axis=-1)
    return centred * lw.rsqrt(lw.mean(centred * centred, axis=-1) + 1e-5) * weight + bias


def launches(function):
    return len(lw._core.sources_of(function, "cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shape",
    [(1,), (5, 1), (70, 13), (2, 35, 128), (33, 2304), (3, 12288), (2, 2**20), (0, 4)],
    ids=str,
)
def test_norms_of_any_width(torch_device, shape, dtype):
    x, weight, bias = (
        leaf(s, torch_device, dtype, k) for k, s in enumerate([shape, shape[-1], shape[-1]])
    )
    assert_same_gradients(rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), x, weight)
    if shape[-1] > 1:
        assert_same_gradients(
            layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b), x, weight, bias
        )


def test_a_norm_is_one_launch_forward_and_two_backward():
    x, weight, bias = leaf((4, 70, 96), "cpu"), leaf(96, "cpu"), leaf(96, "cpu")
    for norm in lambda: rms_norm(x, weight), lambda: layer_norm(x, weight, bias):
        y = norm()
        assert launches(norm) == 1
        assert launches(lambda: y.backward(torch.ones_like(y))) == 2  # noqa: B023
    y = rms_norm(x, weight.detach())
    assert launches(lambda: y.backward(torch.ones_like(y))) == 1


def test_a_biass_gradient_is_a_column_sum_with_no_tensor_of_its_own(torch_device):
    x, bias = leaf((4096, 96), torch_device), leaf(96, torch_device)
    y = lw.kernel(lambda x, bias: lw.gelu(x + bias))(x, bias)
    before = lw.scratch_bytes(torch_device)
    dx, dbias = torch.autograd.grad(y, (x, bias), torch.ones_like(y))
    np.testing.assert_array_equal(dbias.cpu(), column_sum(dx.cpu().numpy(), [0])[0])
    assert lw.scratch_bytes(torch_device) - before <= 0.04 * x.nbytes


def test_gradients_have_the_cpus_bits_and_a_rows_own(torch_device):
    def gradients(device, rows):
        x, weight = (
            leaf((257, 1100), device, torch.bfloat16)[rows],
            leaf(1100, device, torch.bfloat16, 1),
        )
        seed = leaf((257, 1100), device, torch.bfloat16, 2).detach()[rows]
        return [g.cpu() for g in torch.autograd.grad(rms_norm(x, weight), (x, weight), seed)]

    batch = gradients(torch_device, slice(None))
    assert_close(batch, gradients("cpu", slice(None)), rtol=0, atol=0)
    assert torch.equal(gradients(torch_device, 200)[0], batch[0][200])


class Ours:
    sum, mean, amax, amin = (staticmethod(f) for f in (lw.sum, lw.mean, lw.amax, lw.amin))
    tanh = staticmethod(lw.tanh)

    @staticmethod
    def at_elements(reduce, x, **group):
        return reduce(x, **group)

    @staticmethod
    def result(reduce, x, **group):
        return reduce(x, **group)


class Theirs:
    """Each reduction by slices of the whole tensor."""

    sum, mean, amax, amin, tanh = (
        staticmethod(f) for f in (torch.sum, torch.mean, torch.amax, torch.amin, torch.tanh)
    )

    @staticmethod
    def result(reduce, x, axis=None, block=None):
        if block is None:
            return reduce(x.flatten(), 0) if axis is None else reduce(x, axis, keepdim=True)
        height, width = (1, block) if isinstance(block, int) else block
        strips = [
            torch.cat([reduce(b, (-2, -1), keepdim=True) for b in strip.split(width, -1)], -1)
            for strip in x.split(height, -2)
        ]
        return torch.cat(strips, -2)

    @staticmethod
    def at_elements(reduce, x, axis=None, block=None):
        values = Theirs.result(reduce, x, axis, block)
        if block is not None:
            height, width = (1, block) if isinstance(block, int) else block
            values = values.repeat_interleave(height, -2).repeat_interleave(width, -1)
            values = values[..., : x.shape[-2], : x.shape[-1]]
        return values


GROUPS = [
    {"axis": -1},
    {"axis": -1},
    {"block": 2},
    {"block": 4},
    {"block": (2, 4)},
    {"block": 2048},
    {},
]


def random_body(seed):
    def body(library, x, y, z):
        rng = random.Random(seed)

        def reduction():
            return getattr(library, rng.choice(["sum", "mean", "mean", "amax", "amin"]))

        value = x * y + z
        for _ in range(rng.randint(1, 3)):
            group = library.at_elements(reduction(), value, **rng.choice(GROUPS))
            value = library.tanh(value * library.tanh(group * 0.3 + rng.choice([0, y, z])) + x)
        last = rng.choice([*GROUPS, {"axis": 0}, {"axis": (0, -1)}, {"axis": -2}])
        return value * y, library.result(reduction(), value, **last) ** 2

    return body


def broadcast_shape(rng, shape):
    kept = [size if rng.random() < 0.5 else 1 for size in shape]
    return tuple(kept[rng.randint(0, len(kept)) :])


@pytest.mark.parametrize("seed", range(60))
def test_random_kernels_with_operands_that_broadcast(torch_device, seed):
    rng, body = random.Random(seed), random_body(seed)
    shape = rng.choice([(3, 6), (2, 3, 5), (35, 2, 9), (1, 4, 1), (2, 1, 2100)])
    x = leaf(shape[::-1], torch_device, F64, seed).detach().permute(*range(len(shape))[::-1])
    y = leaf(broadcast_shape(rng, shape), torch_device, F64, 1)
    inputs = (x if seed % 2 else x.contiguous()).requires_grad_(), y, leaf((), torch_device, F64, 2)
    kernel = lw.kernel(lambda x, y, *, z: body(Ours, x, y, z))

    def derivatives(function):
        results = function(*inputs)
        seeds = [leaf(r.shape, torch_device, F64, 7) for r in results]
        first = torch.autograd.grad(results, inputs, seeds, create_graph=True)
        weights = [leaf(g.shape, torch_device, F64, 8).detach() for g in first]
        return (
            results,
            first,
            torch.autograd.grad(first, [*inputs, *seeds], weights, materialize_grads=True),
        )

    expected = derivatives(lambda *x: body(Theirs, *x))
    assert_close(derivatives(lambda x, y, z: kernel(x, y, z=z)), expected, rtol=1e-9, atol=1e-9)


def test_the_third_derivative_of_a_norm(torch_device):
    def third(norm):
        inputs = leaf((3, 5), torch_device, F64), leaf(5, torch_device, F64, 1)
        outputs = [norm(*inputs)]
        for _ in range(3):
            outputs = torch.autograd.grad(
                sum(y.sin().sum() for y in outputs), inputs, create_graph=True
            )
        return outputs

    assert_close(
        third(rms_norm), third(lambda x, w: x * (x.square().mean(-1, True) + 1e-6).rsqrt() * w)
    )


@pytest.mark.parametrize("shared", [(5,), (1, 5), (1,), (3, 1)], ids=str)
def test_a_list_shares_a_weight(torch_device, shared):
    shapes, dtypes = [(3, 5), (40, 3, 5), (0, 3, 5), (3, 5)], [F64, F64, F64, torch.float32]
    xs = [
        leaf(shape, torch_device, dtype, k)
        for k, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
    ]

    def theirs(weight, *xs):
        return [F.rms_norm(x, (5,), eps=1e-6) * weight for x in xs]

    weight = leaf(shared, torch_device, F64, 9)
    assert_same_gradients(lambda w, *xs: rms_norm(xs, w), theirs, weight, *xs)
    assert gradgradcheck(
        lambda w, *xs: flat(rms_norm(xs, w)), [weight, xs[0], leaf((2, 3, 5), torch_device, F64)]
    )


@pytest.mark.parametrize(
    ("block", "scales"),
    [(4, (2, 3, 3)), (4, (3,)), ((2, 4), (2, 2, 3)), ((2, 16), (1, 2, 1))],
    ids=str,
)
def test_an_input_of_blocks(torch_device, block, scales):
    kernel = lw.kernel(
        lambda x, s: (x * lw.per_block(s, block), lw.per_block(s, block) * lw.sum(x, block=block))
    )
    inputs = leaf((2, 3, 10), torch_device, F64), leaf(scales, torch_device, F64, 1)
    assert gradcheck(kernel, inputs)
    assert gradgradcheck(kernel, inputs)


def test_a_list_whose_items_differ_in_what_they_need_of_a_total(torch_device):
    kernel = lw.kernel(lambda x, *, gain: x / lw.sum(x * x) * gain + lw.amax(x, axis=-1))
    inputs = [
        leaf(shape, torch_device, F64, k) for k, shape in enumerate([(2, 3), (4,), (2, 2), ()])
    ]

    def some(a, b, c, gain):
        return tuple(kernel([a, b, c], gain=gain)[:2])

    assert gradcheck(some, inputs)
    assert gradgradcheck(some, inputs)


def test_a_total_that_needs_no_gradient_beside_an_unused_item(torch_device):
    xs = [leaf(3, torch_device, F64, k) for k in range(2)]
    w = leaf(3, torch_device, F64, 2).detach()
    ys = lw.kernel(lambda x, w: x * lw.mean(w))(xs, w)
    assert_close(torch.autograd.grad(ys[1].sum(), xs[1])[0], w.mean().expand(3))


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_second_gradient_that_only_some_items_owe_to_a_total(torch_device, is_shared):
    kernel = lw.kernel(lambda x, w: (x * lw.tanh(lw.mean(w)), x * w))

    def some(a, b, v, w):
        scaled, products = kernel([a, b], w if is_shared else [v, w])
        return scaled[0], products[1]

    assert gradgradcheck(some, [leaf(3, torch_device, F64, k) for k in range(4)])


@pytest.mark.parametrize("width", [0, 1, 9])
@pytest.mark.parametrize("gain_is_inside", [False, True])
def test_squares_summed_across(torch_device, width, gain_is_inside):
    @lw.kernel
    def kernel(x, gain):
        inner, outer = (gain, 1) if gain_is_inside else (1, gain)
        return lw.sum(lw.sum(x * inner, block=(2, 4)) * outer, axis=(0, -1))

    x, gain = leaf((2, 5, width), torch_device, F64), leaf((), torch_device, F64, 1)
    seed, weights = leaf((1, 3, 1), torch_device, F64, 2), leaf(x.shape, torch_device, F64, 3)

    def derivatives(y):
        first = torch.autograd.grad(y, (x, gain), seed, create_graph=True)
        return y, first, torch.autograd.grad(first[0], (gain, seed), weights)

    bands = torch.stack([band.sum() for band in (x * gain).split(2, 1)])
    assert_close(derivatives(kernel(x, gain)), derivatives(bands.reshape(1, 3, 1)))


def test_the_largest_down_a_column_of_blocks_one_element_wide(torch_device):
    kernel = lw.kernel(lambda x: lw.amax(lw.sum(x, block=(2, 1)), axis=-2) ** 2)
    assert gradgradcheck(kernel, leaf((5, 3), torch_device, F64))


def test_the_largest_of_an_empty_row_has_a_second_gradient(torch_device):
    x, seed = leaf((2, 0), torch_device), leaf((2, 1), torch_device)
    [first] = torch.autograd.grad(lw.amax(x, axis=-1), x, seed, create_graph=True)
    assert torch.autograd.grad(first.sum(), seed)[0].tolist() == [[0], [0]]


@pytest.mark.parametrize("group", [{}, {"axis": -1}, {"axis": 0}, {"block": 4}], ids=str)
@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin"])
def test_reductions_called_on_tensors(torch_device, name, group):
    ours, theirs = getattr(lw, name), getattr(torch, name)
    x = leaf((4, 6), torch_device)
    assert_same_gradients(
        lambda x: ours(x, **group), lambda x: Theirs.result(theirs, x, **group), x
    )


def test_a_uniform_dropout_keeps_no_values_and_no_layout(torch_device):
    x = leaf((8, 9), torch_device).T * 1
    y = lw.kernel(lambda x, *, seed: lw.where(lw.uniform(seed) < 0.5, x, 0))(x, seed=3)
    with torch.no_grad():
        x.zero_()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], (y != 0).float())


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_groups_in_a_compiled_graph_of_any_size(torch_device, backend):
    blocks = lw.kernel(lambda x, s: (lw.amax(x, block=4), lw.sum(x * lw.per_block(s, 8), axis=0)))

    def model(x, weight, s):
        y = rms_norm(x, weight)
        return y, *blocks(y, s)

    torch.compiler.reset()
    fast = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows, width, stance in (5, 18, "default"), (7, 30, "fail_on_recompile"):
        inputs = [
            leaf(s, torch_device, seed=k)
            for k, s in enumerate([(rows, width), width, -(-width // 8)])
        ]
        with torch.compiler.set_stance(stance):
            assert_same_gradients(fast, model, *inputs)
