"""The layers against PyTorch's definitions in float64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import lanewise as lw
import lanewise.torch as lt
from gradients import flat, leaf
from support import Guarded, assert_same_bits, put

F64 = torch.float64
INF, NAN = math.inf, math.nan


def rope(x, cos, sin, interleaved=False):
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        across = torch.stack([-turning[..., 1::2], turning[..., 0::2]], -1).flatten(-2)
    else:
        first, second = turning.chunk(2, -1)
        across = torch.cat([-second, first], -1)
    return torch.cat([turning * cos + across * sin, rest], -1)


def with_residual(x, weight, residual):
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, 1e-6), total


def targets_for(x):
    classes = torch.randint(x.shape[-1], x.shape[:-1], generator=torch.Generator().manual_seed(1))
    classes.view(-1)[1::3] = -100
    return classes.to(x.device)


def their_loss(x, target, softcap=None, **options):
    x = x if softcap is None else softcap * torch.tanh(x / softcap)
    loss = F.cross_entropy(x.reshape(-1, x.shape[-1]), target.flatten(), **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def loss_with(**options):
    def ours(x):
        return lw.cross_entropy(x, targets_for(torch.empty(x.shape)).to(x.device), **options)

    return ours, lambda x: their_loss(x, targets_for(x), **options), "x"


#: Ours, PyTorch's, and the inputs: x is full, w one row, and t a table for about half of it.
LAYERS = {
    "rms_norm": (lw.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), "xw"),
    "rms_norm bare": (lw.rms_norm, lambda x: F.rms_norm(x, x.shape[-1:], None, 1e-6), "x"),
    "rms_norm offset": (
        lambda x, w: lw.rms_norm(x, w, 0.01, offset=1),
        lambda x, w: F.rms_norm(x, w.shape, w + 1, 0.01),
        "xw",
    ),
    "rms_norm residual": (lambda x, w, r: lw.rms_norm(x, w, residual=r), with_residual, "xwx"),
    "layer_norm": (lw.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b), "xww"),
    "layer_norm bare": (lw.layer_norm, lambda x: F.layer_norm(x, x.shape[-1:]), "x"),
    "softmax": (lw.softmax, lambda x: x.softmax(-1), "x"),
    "log_softmax": (lw.log_softmax, lambda x: x.log_softmax(-1), "x"),
    "logsumexp": (lw.logsumexp, lambda x: x.logsumexp(-1, keepdim=True), "x"),
    "swiglu": (lw.swiglu, lambda a, b: F.silu(a) * b, "xx"),
    "swiglu halves": (lw.swiglu, lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], "x"),
    "geglu": (lw.geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, "xx"),
    "geglu halves": (
        lambda x: lw.geglu(x, approximate="none"),
        lambda x: F.gelu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
        "x",
    ),
    "rope": (lw.rope, rope, "xww"),
    "rope partly": (lw.rope, rope, "xtt"),
    "rope interleaved": (
        lambda *inputs: lw.rope(*inputs, interleaved=True),
        lambda *inputs: rope(*inputs, interleaved=True),
        "xtt",
    ),
    "cross_entropy": loss_with(reduction="none"),
    "cross_entropy capped": loss_with(reduction="none", softcap=2.0, label_smoothing=0.1),
    "cross_entropy mean": loss_with(label_smoothing=0.2),
    "cross_entropy sum": loss_with(reduction="sum"),
}


def inputs_for(name, shape, device, dtype):
    shapes = {"x": shape, "w": shape[-1:], "t": (max(shape[-1] // 4, 1) * 2,)}
    return [leaf(shapes[kind], device, dtype, k) for k, kind in enumerate(LAYERS[name][2])]


def values_and_gradients(function, inputs, seed_dtype):
    results = flat(function(*inputs))
    seeds = [leaf(y.shape, y.device, seed_dtype, 9 + k).to(y.dtype) for k, y in enumerate(results)]
    return [*results, *torch.autograd.grad(results, inputs, [s.detach() for s in seeds])]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_the_error_is_at_most_twice_pytorchs(torch_device, name, dtype):
    ours, theirs, _ = LAYERS[name]
    for shape in (300, 70), (2, 35, 128), (40, 2310), (40, 20480):
        inputs = inputs_for(name, shape, torch_device, dtype)
        wide = [x.detach().double().requires_grad_() for x in inputs]
        found, eager, true = (
            values_and_gradients(*each, dtype)
            for each in [(ours, inputs), (theirs, inputs), (theirs, wide)]
        )
        for a, b, exact in zip(found, eager, true, strict=True):
            is_loss = name.startswith("cross_entropy") and a is found[0]
            assert (a.dtype, a.shape) == (torch.float32 if is_loss else dtype, exact.shape)
            # PyTorch's error in one number may be none by luck, so that gets a few roundings.
            luck = 2 * torch.finfo(a.dtype).eps * exact.abs().item() if a.ndim == 0 else 0
            assert (a - exact).norm() <= max(2 * (b - exact).norm(), luck), shape


@pytest.mark.parametrize("name", LAYERS)
def test_first_and_second_gradients(torch_device, name):
    inputs = inputs_for(name, (3, 8), torch_device, F64)
    assert gradcheck(LAYERS[name][0], inputs)
    assert gradgradcheck(LAYERS[name][0], inputs, fast_mode=True)


@pytest.mark.parametrize("name", [name for name in LAYERS if "cross_entropy" not in name])
def test_the_cpus_bits_in_any_layout_and_for_a_row_alone(device, name):
    ours, rng = LAYERS[name][0], np.random.default_rng(0)
    arrays = [x.detach().numpy() for x in inputs_for(name, (257, 72), "cpu", torch.float32)]
    expected = flat(ours(*arrays))
    strided = flat(ours(*(Guarded(x, device, rng).tensor for x in arrays)))
    for found, wanted in zip(strided, expected, strict=True):
        assert_same_bits(found, wanted)
    for rows in slice(200, 201), slice(2, None):
        alone = flat(ours(*(put(x[rows] if x.ndim > 1 else x, device) for x in arrays)))
        assert_same_bits(alone[0], expected[0][rows])


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "softcap": 3.0}], ids=str)
def test_the_loss_has_one_answer_on_any_device_in_a_list_and_in_a_kernel(device, options):
    rng = np.random.default_rng(0)
    x, target = rng.standard_normal((9, 2500), np.float32), rng.integers(0, 2500, 9)
    expected = lw.cross_entropy(x, target, reduction="none", **options)
    given = [Guarded(each, device, rng).tensor for each in (x, target)]
    assert_same_bits(lw.cross_entropy(*given, reduction="none", **options), expected)

    lists = [[put(each[:4], device), put(each[4:], device)] for each in (x, target)]
    out = [put(np.zeros(n, np.float32), device) for n in (4, 5)]
    assert lw.cross_entropy(*lists, reduction="none", out=out, **options) is out
    assert_same_bits(np.concatenate(out), expected)
    np.testing.assert_allclose(lw.cross_entropy(*lists, **options), expected.mean(), 1e-6)

    kernel = lw.kernel(lambda x, target: lw.cross_entropy(x, target, reduction="none", **options))
    assert_same_bits(kernel(put(x, device), put(target[:, None], device)), expected[:, None])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_shorter_exp_below_a_peak_has_the_bits_of_exp(device, dtype):
    x = np.append(np.linspace(-110 if dtype == np.float32 else -750, 0, 99999, dtype=dtype), -INF)
    x = put(x.astype(dtype), device)
    assert_same_bits(lw.kernel(lambda x: lw.exp(x - lw.amax(x, axis=-1)))(x), lw.exp(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("factor", [-0.5, 0.5])
def test_a_gaussian_has_the_bits_of_exp(device, dtype, factor):
    x = np.append(np.linspace(-40, 40, 9999), [-INF, INF, NAN]).astype(dtype)
    found = lw.kernel(lambda x: lw.exp(factor * x * x))(put(x, device))
    assert_same_bits(found, lw.exp(dtype(factor) * x * x))


SPECIAL_ROWS = [
    [0, -INF, 1, -INF],
    [-INF] * 4,
    [INF, 0, 1, 2],
    [NAN, 0, 1, 2],
    [1e30, -1e30, 0, 1e30],
    [10000, 10001, 10002, 10003],
    [0, 0, 0, 0],
]


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_special_values_of_the_softmaxes(torch_device, name):
    x = torch.tensor(SPECIAL_ROWS, device=torch_device, requires_grad=True)
    found, expected = (values_and_gradients(f, [x], x.dtype) for f in LAYERS[name][:2])
    assert_close(found[0], expected[0], equal_nan=True)
    # Where logsumexp is infinite or huge, PyTorch's gradient is an accident of x - logsumexp(x).
    rows = [0, 1, 3, 6] if name == "logsumexp" else slice(None)
    assert_close(found[1][rows], expected[1][rows], equal_nan=True)


@pytest.mark.parametrize("smoothing", [0, 0.25])
@pytest.mark.parametrize("padding", [0, 2044])
@pytest.mark.parametrize("wanted", [0, 1, -100])
def test_special_values_of_the_loss(torch_device, smoothing, padding, wanted):
    x = F.pad(torch.tensor(SPECIAL_ROWS), (0, padding), value=-INF).to(torch_device)
    target = torch.full(x.shape[:1], wanted, device=torch_device)
    found, expected = (
        values_and_gradients(
            lambda x, f=f: f(x, target, reduction="none", label_smoothing=smoothing),
            [x.requires_grad_()],
            x.dtype,
        )
        for f in (lw.cross_entropy, F.cross_entropy)
    )
    assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("kind", ["list", "tensor"])
def test_no_smoothing_in_any_form_leaves_masked_logits_out(torch_device, kind):
    x = torch.tensor([[0.5, -INF, 2.0]], device=torch_device, requires_grad=True)
    target = torch.tensor([0], device=torch_device)
    zero = [0.0] if kind == "list" else torch.zeros((), device=torch_device)
    found = lw.cross_entropy([x], [target], label_smoothing=zero)
    assert_close(*([y, *torch.autograd.grad(y, x)] for y in (found, F.cross_entropy(x, target))))


def test_a_target_out_of_range_is_nan(device):
    x = put(np.zeros((5, 3), np.float32), device)
    target = put(np.array([3, -1, 2**40, 2, -100]), device)
    found = np.asarray(lw.cross_entropy(x, target, reduction="none"))
    np.testing.assert_allclose(found, [NAN, NAN, NAN, math.log(3), 0], 1e-6)


def test_a_mean_of_no_rows_is_nan_and_has_no_gradient(torch_device):
    x = leaf((2, 3), torch_device)
    loss = lw.cross_entropy(x, torch.tensor([7, 7], device=torch_device), ignore_index=7)
    assert loss.isnan()
    assert not torch.autograd.grad(loss, x)[0].any()
    assert lw.cross_entropy(x[:0], x[:0, 0].long(), reduction="sum") == 0


def test_layer_norm_far_from_zero(device):
    steps = np.random.default_rng(0).integers(0, 4, (3, 1000)) * [[0], [1], [64]]
    x = np.float32(1234567 + steps / 8)
    expected = F.layer_norm(torch.tensor(x, dtype=F64), [1000])
    np.testing.assert_allclose(lw.layer_norm(put(x, device)), expected, 1e-5, 1e-6)


def test_eps_and_the_sums_are_never_narrowed(torch_device):
    x = torch.tensor([[0, 0], [60000, 60000], [1e-4, 1e-4]], device=torch_device).half()
    expected = F.rms_norm(x.double(), [2], None, 1e-9).half()
    assert_close(lw.rms_norm(x, eps=1e-9), expected, rtol=0, atol=0)


def test_the_result_has_the_first_arguments_dtype(torch_device):
    x, wide = leaf((3, 4), torch_device, torch.bfloat16), leaf(4, torch_device)
    for y in lw.rms_norm(x, wide), lw.layer_norm(x, wide.double()), lw.rope(x, wide, wide):
        assert y.dtype == torch.bfloat16
    y, total = lw.rms_norm(x, residual=x.float())
    assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32)


def test_the_residuals_sum_is_rounded_first_and_may_be_in_place(torch_device):
    x, residual = (leaf((5, 64), torch_device, torch.bfloat16, k).detach() for k in (0, 1))
    expected = lw.rms_norm(x + residual), x + residual
    lw.rms_norm(x, residual=residual, out=(x, residual))
    assert_close((x, residual), expected, rtol=0, atol=0)


def test_a_backward_pass_leaves_a_shared_gradient_alone(torch_device):
    x, r = (torch.tensor([3.0, 4.0], device=torch_device, requires_grad=True) for _ in range(2))
    incoming = torch.tensor([1.0, 0.0], device=torch_device)
    dx, dr = torch.autograd.grad(r + lw.rms_norm(x, eps=0), (x, r), incoming)
    assert dr.tolist() == incoming.tolist() == [1, 0]
    assert dx.tolist() == pytest.approx([0.1810, -0.1358], abs=5e-5)


def test_a_second_backward_pass_of_swiglu_is_the_first(torch_device):
    x = torch.tensor([1.0, 2.0], device=torch_device, requires_grad=True)
    y = lw.swiglu(x)
    for _ in range(2):
        found = torch.autograd.grad(y.sum(), x, retain_graph=True)[0]
        assert [y.item(), *found.tolist()] == pytest.approx([1.4621, 1.8553, 0.7311], abs=5e-5)


def test_slices_of_one_projection_are_normed_and_turned_without_a_copy(torch_device):
    joint = leaf((2, 7, 6 * 16), torch_device, torch.bfloat16)
    weight, cos, sin = (leaf(s, torch_device, joint.dtype) for s in (16, (7, 16), (2, 1, 7, 16)))

    def attend(as_given):
        heads = joint.unflatten(-1, (6, 16)).transpose(1, 2).split([4, 2], 1)
        return [lw.rope(lw.rms_norm(as_given(x), weight), cos, sin) for x in heads]

    found, expected = (
        values_and_gradients(lambda *_, f=f: attend(f), [joint, weight], joint.dtype)
        for f in (lambda x: x, torch.Tensor.contiguous)
    )
    assert_close(found, expected, rtol=0, atol=0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        attend(lambda x: x)
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_in_place(device, interleaved):
    x, cos, sin = (leaf(s, "cpu", seed=k).detach() for k, s in enumerate([(90, 48), 32, 32]))
    given = [put(each.numpy(), device) for each in (x, cos, sin)]
    lw.rope(*given, interleaved=interleaved, out=given[0])
    assert_close(torch.tensor(given[0].numpy()), rope(x, cos, sin, interleaved))


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def classes(*shape):
    return torch.zeros(shape, dtype=torch.int64)


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.rms_norm(ones(3, 1), ones(4)), r"rms_norm: weight has shape \(4,\), but x has"),
        (lambda: lw.rms_norm(ones(3, 4), ones(1)), r"rms_norm: weight has shape \(1,\), but x has"),
        (lambda: lw.rms_norm(ones(4), ones(3, 4)), r"rms_norm: weight has shape \(3, 4\)"),
        (lambda: lw.rms_norm(ones(3, 4), 1e-6), "rms_norm: weight"),
        (lambda: lw.rms_norm(ones(3, 4), None, 1e-6, 1), "rms_norm: takes 3 positional"),
        (lambda: lw.rms_norm(ones(3, 4), residual=ones(4)), r"rms_norm: residual has shape \(4,"),
        (lambda: lw.layer_norm([ones(4), ones(5)], None, ones(4)), r"bias has .* but x\[1\] has"),
        (lambda: lw.softmax(ones()), "softmax: there is no axis -1"),
        (lambda: lw.softmax(classes(3)), "softmax: x has dtype int64, but must be a float"),
        (lambda: lw.swiglu(ones(2, 5)), "swiglu: gate is 5 wide, which does not split into 2"),
        (lambda: lw.geglu(ones(4), approximate="erf"), "geglu: approximate is 'erf'"),
        (lambda: lw.rope(ones(2, 4), ones(6), ones(6)), r"rope: cos has shape \(6,\), but x has"),
        (lambda: lw.rope(ones(2, 4), ones(4), ones(1)), r"rope: sin has shape \(1,\), but cos has"),
        (lambda: lw.rope(ones(2, 4), ones(3, 4), ones(3, 4)), r"rope: cos has shape \(3, 4\)"),
        (lambda: lw.rope(ones(2, 4), ones(3), ones(3)), "rope: cos is 3 wide"),
        (lambda: lw.rope(ones(2, 4), ones(), ones()), "rope: cos has no dimensions"),
        (lambda: lw.rms_norm(ones(), ones(4)), "rms_norm: x has no dimensions"),
        (lambda: lw.cross_entropy(ones(), classes()), "entropy: logits has no dimensions"),
        (lambda: lw.cross_entropy(ones(3, 4), classes(1)), r"target has shape \(1,\), but logits"),
        (lambda: lw.cross_entropy(ones(3, 4), classes(3, 1)), r"target has shape \(3, 1\), but"),
        (lambda: lw.cross_entropy(ones(3, 4), ones(3)), "cross_entropy: target has dtype float32"),
        (lambda: lw.cross_entropy(ones(4), classes(), reduction="max"), "entropy: reduction is"),
        (lambda: lw.cross_entropy(ones(4), classes(), label_smoothing=2), "label_smoothing is 2"),
        (lambda: lw.cross_entropy(ones(4), classes(), softcap=0), "cross_entropy: softcap is 0"),
        (lambda: lw.cross_entropy(ones(4), classes(), softcap=1e39), r"softcap is 1e\+39, but"),
        (lambda: lw.cross_entropy([], []), "cross_entropy: logits is an empty list"),
        (lambda: lt.RMSNorm(4, elementwise_affine=False)(ones(5)), r"RMSNorm: x has shape \(5,"),
    ],
)
def test_bad_input_is_named(call, message, records):
    with torch.set_grad_enabled(records), pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("name", ["rms_norm residual", "rope partly", "cross_entropy mean"])
def test_a_compiled_layer_is_the_same(name):
    inputs = inputs_for(name, (5, 8), "cpu", torch.float32)
    target = torch.arange(5)
    ours = LAYERS[name][0] if "entropy" not in name else lambda x: lw.cross_entropy(x, target)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_close(*(values_and_gradients(f, inputs, F64) for f in (compiled, ours)), rtol=0, atol=0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RMSNorm", (6,)),
        ("RMSNorm", ((5, 6), 0.1)),
        ("RMSNorm", (6, None, False)),
        ("LayerNorm", (6,)),
        ("LayerNorm", ((5, 6), 0.1, True, False)),
        ("LayerNorm", (6, 1e-5, False)),
    ],
)
def test_the_modules_are_pytorchs(torch_device, name, arguments, dtype, autocast):
    ours, theirs = (getattr(m, name)(*arguments).to(torch_device, dtype) for m in (lt, torch.nn))
    for parameter in theirs.parameters():
        parameter.data = leaf(parameter.shape, torch_device, dtype, 3).detach()
    ours.load_state_dict(theirs.state_dict())
    x = (leaf((4, 5, 6), torch_device, dtype) / 1000).detach().requires_grad_()
    with torch.autocast(torch.device(torch_device).type, torch.bfloat16, autocast):
        found, expected = (
            values_and_gradients(lambda x, *_, m=m: m(x), [x, *m.parameters()], dtype)
            for m in (ours, theirs)
        )
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, rtol=0, atol=4 * torch.finfo(dtype).eps * b.abs().max().item())


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_a_modules_result_can_be_viewed_as_pytorchs_can(torch_device, name):
    x = leaf((4, 6, 5), torch_device, torch.float32).transpose(1, 2)
    assert_close(*(getattr(m, name)(6).to(torch_device)(x).view(-1, 6) for m in (lt, torch.nn)))


@pytest.mark.parametrize(
    "coded", [lambda x: lw.quantize(x, 0.1, 0, "int8"), lambda x: lw.quantize_blocks(x, "mxfp8")]
)
def test_quantized_tensors_do_not_get_past_the_checks_of_shapes(coded):
    x = leaf((4, 32), "cpu", torch.float32).detach()
    with pytest.raises(ValueError, match=r"cross_entropy: target has shape \(1,\), but logits"):
        lw.cross_entropy(coded(x), torch.tensor([3]))
    with pytest.raises(ValueError, match=r"rms_norm: weight has shape \(4, 32\), but x"):
        lw.rms_norm(x[:1], coded(x))
    values, target = lw.dequantize(coded(x)), torch.arange(4)
    assert_close(lw.cross_entropy(coded(x), target), F.cross_entropy(values, target))
    assert_close(lw.rms_norm(coded(x), coded(x[0])), F.rms_norm(values, [32], values[0], 1e-6))


@pytest.mark.parametrize(
    ("reduction", "out", "message"),
    [
        ("mean", torch.zeros(3), r"out takes a reduction, so it must be one tensor of shape \(\)"),
        ("none", torch.zeros(3), r"out has shape \(3,\), but the result has shape \(4,\)"),
        ("none", torch.zeros(()), r"out has shape \(\), but the result has shape \(4,\)"),
        ("sum", torch.zeros((), dtype=torch.int32), "out has dtype int32"),
        ("sum", torch.zeros((), requires_grad=True), "out requires grad"),
    ],
)
def test_the_loss_names_a_bad_out(reduction, out, message):
    with pytest.raises((TypeError, ValueError), match=f"^cross_entropy: {message}"):
        lw.cross_entropy(torch.ones(4, 5), torch.arange(4), reduction=reduction, out=out)


def test_the_loss_takes_no_out_under_autograd():
    logits = torch.ones(4, 5, requires_grad=True)
    with pytest.raises(ValueError, match=r"^cross_entropy: logits requires grad, but out="):
        lw.cross_entropy(logits, torch.arange(4), out=torch.zeros(()))
