"""Gradients of users' kernels, eager and under torch.compile."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lanewise as lw
from gradients import assert_same_gradients, flat, leaf


@lw.kernel
def block(x, bias, keep, *, gain):
    hidden = lw.gelu(x + bias)
    return lw.where(keep, hidden * gain, x), hidden > 0, lw.sigmoid(hidden)


def block_in_pytorch(x, bias, keep, gain):
    hidden = F.gelu(x + bias)
    return torch.where(keep, hidden * gain, x), hidden.sigmoid()


def block_inputs(device, dtype=torch.float32, rows=6):
    x, bias = leaf((5, rows), device, dtype).detach().T, leaf((5,), device, dtype, 1)
    return x.requires_grad_(), bias, leaf((rows, 1), device, seed=2) > 0, leaf((), device, dtype, 3)


def float_results(x, bias, keep, gain):
    return block(x, bias, keep, gain=gain)[::2]


@lw.kernel
def statistics(x, *, shift, weight):
    y = x - shift
    size = lw.sqrt(lw.sum(y * y) / lw.sum(x > -9)) * weight
    return y, size, lw.amax(abs(y)), lw.amax(y, per_tensor=True) * shift + lw.sum(x, True) * weight


def statistics_in_pytorch(xs, shifts, weight):
    ys = [x - shift for x, shift in zip(xs, shifts, strict=True)]
    every = torch.cat([y.flatten() for y in ys])
    each = [y.amax() * s + x.sum() * weight for x, y, s in zip(xs, ys, shifts, strict=True)]
    return ys, every.square().mean().sqrt() * weight, every.abs().amax(), torch.stack(each)


@lw.kernel
def dropout(x, other, *, seed):
    lw.assign(seed, seed + 1)
    return lw.where(lw.random_bits(seed) % 2 == 0, x * other, 0)


@lw.kernel
def watched(x, *, largest):
    y = x / largest
    lw.assign(largest, lw.max(largest, lw.detach(lw.amax(abs(x)))))
    return y


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_chain_with_several_results(torch_device, dtype):
    inputs = block_inputs(torch_device, dtype)
    assert_same_gradients(float_results, block_in_pytorch, *inputs)
    if dtype == torch.float64:
        assert gradcheck(float_results, inputs)
        assert gradgradcheck(float_results, inputs)


def test_the_backward_is_one_launch_that_writes_a_shared_gradient_once():
    x, other = leaf((6, 5), "cpu"), leaf((6, 5), "cpu")
    y = lw.kernel(lambda x, other: lw.gelu(x + other) * 2)(x, other)
    [source] = lw._core.sources_of(lambda: y.backward(torch.ones(6, 5)), "cpu")
    assert source.count("store") == 1


def test_lists_with_shared_and_own_operands(torch_device):
    def ours(a, b, bias, gain_a, gain_b):
        return flat(block([a, b], bias, True, gain=[gain_a, gain_b])[::2])

    def theirs(a, b, bias, *gains):
        keep = torch.tensor(True, device=torch_device)
        rows = [block_in_pytorch(x, bias, keep, g) for x, g in zip((a, b), gains, strict=True)]
        return list(zip(*rows, strict=True))

    shapes = (2, 3), (3,), (3,), (), (1,)
    inputs = [leaf(shape, torch_device, torch.float64, k) for k, shape in enumerate(shapes)]
    assert_same_gradients(ours, theirs, *inputs)
    assert gradcheck(ours, inputs)
    assert gradcheck(lambda a, b, g: flat(block([a, b], 1, True, gain=[2.0, g])[0]), inputs[::2])


def test_sums_and_maxima(torch_device):
    def ours(a, b, shift, weight):
        return flat(statistics([a, b], shift=shift, weight=weight))

    def theirs(a, b, shift, weight):
        return statistics_in_pytorch([a, b], [shift] * 2, weight)

    shapes = (2, 3), (4,), (), ()
    inputs = [leaf(shape, torch_device, torch.float64, k) for k, shape in enumerate(shapes)]
    assert gradcheck(ours, inputs)
    assert gradgradcheck(ours, inputs)
    assert gradcheck(lambda x, s: statistics(x, shift=s, weight=2), inputs[::2])
    inputs[1] = torch.tensor([9.0, 1, 9, 9]).to(inputs[1].detach()).requires_grad_()
    assert_same_gradients(ours, theirs, *inputs)


def test_a_loss_over_a_list_with_a_weight_for_each_tensor(torch_device):
    @lw.kernel
    def loss(x, target, *, weight, count):
        return lw.sum(weight * (x - target) ** 2) / count

    def theirs(a, b, target, u, v):
        return (u * (a - target).square().sum() + v * (b - target).square().sum()) / 7

    inputs = [leaf(shape, torch_device, seed=k) for k, shape in enumerate([(3,), (4,), (), (), ()])]
    assert_same_gradients(
        lambda a, b, t, u, v: loss([a, b], t, weight=[u, v], count=7), theirs, *inputs
    )


UNARY = [
    (lambda x: -x, torch.neg),
    (abs, abs),
    (lw.relu, torch.relu),
    (lw.tanh, torch.tanh),
    (lw.silu, F.silu),
    (lw.erf, torch.erf),
    (lambda x: lw.log(x * x + 1), lambda x: (x * x + 1).log()),
    (lambda x: (x**2 + 2) ** -0.5, lambda x: (x**2 + 2) ** -0.5),
]
BINARY = [
    *[(f, f) for f in (lambda a, b: a + b, lambda a, b: a - 2 * b, lambda a, b: a * b)],
    (lambda a, b: a / (abs(b) + 1), lambda a, b: a / (abs(b) + 1)),
    (lw.max, torch.maximum),
    (lambda a, b: lw.where(a > 0.3, a, b), lambda a, b: torch.where(a > 0.3, a, b)),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_kernels(torch_device, seed):
    def body(library, x, y, z):
        rng, values = random.Random(seed), [x, y, z]
        for _ in range(14):
            table, count = rng.choice([(UNARY, 1), (BINARY, 2), (BINARY, 2)])
            values.append(rng.choice(table)[library](*rng.choices(values[-5:], k=count)))
        return values[-1] + x * y, values[-2] * z + x * y

    ours = lw.kernel(lambda x, y, *, z: body(0, x, y, z))
    shapes = (3, 7), (7,), ()
    inputs = [leaf(shape, torch_device, torch.float64, seed + k) for k, shape in enumerate(shapes)]
    assert_same_gradients(lambda x, y, z: ours(x, y, z=z), lambda *x: body(1, *x), *inputs)


def test_detach_makes_a_straight_through_estimator(torch_device):
    x = leaf((9,), torch_device)
    rounded = lw.kernel(lambda x: x + lw.detach(lw.round(x) - x))
    assert_same_gradients(rounded, lambda x: x + (x.round() - x).detach(), x)


def test_the_gradient_is_that_of_the_body_as_it_was_traced(torch_device):
    x = leaf((), torch_device)
    y = x
    for factor in (2, 3):
        y = lw.kernel(lambda x: x * factor)(y)  # noqa: B023
    assert torch.autograd.grad(y, x)[0] == 6


@pytest.mark.parametrize("shapes", [[(8, 9), (8, 9)], [(8, 1), (9,)]])
def test_the_backward_draws_the_same_noise_in_any_layout(torch_device, shapes):
    x = torch.ones(shapes[0][::-1], device=torch_device).T.requires_grad_()
    other = torch.ones(shapes[1], device=torch_device)
    seed = torch.tensor(5, device=torch_device)
    y = dropout(x, other, seed=seed)
    assert seed == 6
    assert torch.equal(y, dropout(x.detach(), other, seed=seed - 1))
    values = leaf((8, 9), torch_device).detach()
    for grad in (values, values.T.contiguous().T):
        [found] = torch.autograd.grad(y, x, grad, retain_graph=True)
        assert_close(found, (y.detach() * grad).sum_to_size(x.shape))


def test_a_statistic_is_assigned_once_and_its_old_value_is_used(torch_device):
    x = torch.tensor([1.0, -8], device=torch_device, requires_grad=True)
    largest = torch.tensor(2.0, device=torch_device)
    y = watched(x, largest=largest)
    assert largest == 8
    largest.zero_()
    y.sum().backward()
    assert (x.grad.tolist(), largest.item()) == ([0.5, 0.5], 0)


def test_assignments_that_would_lose_a_gradient_are_refused(torch_device):
    x, plain = leaf((3,), torch_device), torch.zeros(3, device=torch_device)
    update = lw.kernel(lambda p, g: lw.assign(p, p - g))
    with pytest.raises(ValueError, match="p requires grad, but is assigned to"):
        update(x, plain)
    with pytest.raises(ValueError, match="g requires grad, but its gradient would be lost in p"):
        update(plain, x)
    with pytest.raises(ValueError, match="would be lost in largest"):
        lw.kernel(lambda x, *, largest: lw.assign(largest, lw.amax(x)))(x, largest=plain[0])
    with pytest.raises(ValueError, match="may be skipped needs out="):
        lw.kernel(lambda x: x * 2)(x, skip_if=plain[0])
    assert not plain.any()
    assert lw.kernel(lambda x, *, flag: lw.raise_if(x == x, flag))(x, flag=plain[0]) is None
    assert plain[0] == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_result_made_of_bits_needs_detach(torch_device, dtype):
    def bits(x):
        return lw.bitcast(x, f"int{torch.finfo(dtype).bits}")

    def halved(x):
        return lw.bitcast(bits(x) - round(1 / torch.finfo(dtype).eps), dtype)

    x = leaf((9,), torch_device, dtype)
    with pytest.raises(ValueError, match=r"halved: x requires grad, but .* lost in bitcast"):
        lw.kernel(halved)(x)
    with pytest.raises(ValueError, match="would be lost in bitcast or split_words"):
        lw.kernel(lambda x: lw.join_words(lw.split_words(lw.cast(x, "float64"))[0], 0))(x)
    for body, theirs in [
        (lambda x: x * halved(lw.detach(x)), lambda x: x * x.detach() / 2),
        (lambda x: x * lw.detach(halved(x)), lambda x: x * x.detach() / 2),
        (lambda x: lw.where(bits(x) < 0, 0, x), torch.relu),
    ]:
        assert_same_gradients(lw.kernel(body), theirs, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(torch_device, reentrant):
    x = leaf((5,), torch_device)
    checkpoint(lambda x: lw.tanh(x * 2), x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, 2 / (2 * x.detach()).cosh() ** 2)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def model(x, bias, keep, gain):
    y, z = float_results(x, bias, keep, gain)
    y = lw.relu_(lw.cast(y, torch.float64) - 0.1)
    return lw.leaky_relu([y, z], gain), statistics(x, shift=gain, weight=x.shape[0])[1:3]


def model_in_pytorch(x, bias, keep, gain):
    y, z = block_in_pytorch(x, bias, keep, gain)
    rest = statistics_in_pytorch([x], [gain], x.shape[0])[1:3]
    return [t.where(t > 0, t * gain) for t in ((y - 0.1).relu(), z)], rest


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_graph_of_any_size(torch_device, backend):
    function = compiled(model, backend, dynamic=True)
    assert_same_gradients(function, model_in_pytorch, *block_inputs(torch_device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_gradients(function, model_in_pytorch, *block_inputs(torch_device, rows=9))


def test_a_compiled_graph_writes_where_the_eager_call_does(torch_device):
    def function(x, out, flag, slope):
        lw.clamp_([x], max=1.5)
        lw.leaky_relu(x, slope, out=out)
        return block(x, 1, True, gain=2, out=(x, out > 9, out), skip_if=flag)[1]

    fast = compiled(function)
    for skip, slope in (0, 0.5), (1, 0.25):
        start = leaf((9,), torch_device).detach(), torch.zeros(9, device=torch_device).double()
        ours, plain = ([x.clone() for x in start] for _ in range(2))
        flag = torch.tensor(skip, device=torch_device)
        assert torch.equal(fast(*ours, flag, slope), function(*plain, flag, slope))
        assert_close(ours, plain, rtol=0, atol=0)


def test_a_compiled_graph_under_autocast(torch_device):
    def run(gelu, prepare):
        def function(x, weight):
            with torch.autocast(torch.device(torch_device).type, torch.bfloat16):
                return gelu((x @ weight).T)

        inputs = leaf((4, 8), torch_device), leaf((8, 8), torch_device, seed=1)
        y = prepare(function)(*inputs)
        return y, torch.autograd.grad(y, inputs, torch.ones_like(y))

    assert_close(run(lw.gelu, compiled), run(F.gelu, lambda f: f), rtol=0.02, atol=0.05)


def test_inductor_keeps_the_values_that_a_kernel_overwrites(torch_device):
    def function(x, seed, largest):
        return watched(lw.silu(dropout(x.T, 2.0, seed=seed)), largest=largest)

    def run(function):
        x = leaf((4, 8), torch_device)
        state = torch.tensor([5], device=torch_device), torch.tensor([0.5], device=torch_device)
        y = function(x, *state)
        return y, torch.autograd.grad(y, x, torch.ones_like(y)), state

    # The graph needs no C++ of Inductor's, so its slow trial of the compiler is left out.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):
        assert_close(run(compiled(function, "inductor")), run(function), rtol=0, atol=0)


def test_an_exported_graph_runs_but_refuses_a_gradient(torch_device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return lw.gelu(x) + x

    x = leaf((5,), torch_device)
    exported = torch.export.export(Model(), (torch.ones_like(x),)).module()
    assert torch.equal(exported(x.detach()), Model()(x))
    with pytest.raises(ValueError, match="gelu: x requires grad"):
        exported(x)
