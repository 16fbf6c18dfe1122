"""Gradients of the built-ins, against PyTorch's autograd and finite differences."""

import copy
import inspect
import math
import pickle

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import lanewise as lw
from gradients import assert_same_gradients, leaf

ACTIVATIONS = [
    ("hardtanh", (-2, 0.5)),
    ("threshold", (0.5, -3.0)),
    ("relu", ()),
    ("relu6", ()),
    ("leaky_relu", (0.125,)),
    ("hardshrink", ()),
    ("hardswish", ()),
    ("hardsigmoid", ()),
    ("gelu", ("none",)),
    ("gelu", ("tanh",)),
    ("silu", ()),
    ("sigmoid", ()),
    ("tanh", ()),
    ("softplus", ()),
    ("softplus", (1.5, 3)),
    ("elu", (0.5,)),
    ("mish", ()),
    ("logsigmoid", ()),
    ("abs", ()),
    ("clamp", (-2, 0.5)),
    ("clamp", (0.5,)),
    ("clamp", (None, 0.5)),
]
FUNCTIONS = [(n, ()) for n in ("exp", "expm1", "erf", "sign", "round", "floor", "ceil")]
FUNCTIONS += [(n, ()) for n in ("exp2", "sin", "cos", "trunc", "nan_to_num")]
POSITIVE = [(n, ()) for n in ("log", "log2", "log1p", "sqrt", "rsqrt")]
KINKS = [0.0, 0.5, -0.5, -2, 3, -3, 6]


def pair(name, arguments):
    def theirs(x):
        if name == "gelu":
            return F.gelu(x, approximate=arguments[0])
        return (getattr(F, name, None) or getattr(torch, name))(x, *arguments)

    return lambda x: getattr(lw, name)(x, *arguments), theirs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "arguments"), ACTIVATIONS + FUNCTIONS + POSITIVE, ids=str)
def test_gradients_are_pytorchs_at_the_kinks_too(torch_device, name, arguments, dtype):
    x = torch.cat([torch.linspace(-7.1, 7, 200), torch.tensor(KINKS)]).to(dtype)
    if name == "clamp":  # PyTorch's versions differ at its bounds
        x = x[(x != -2) & (x != 0.5)]
    x = x.abs() + 0.01 if (name, arguments) in POSITIVE else x
    assert_same_gradients(*pair(name, arguments), x.to(torch_device).requires_grad_())


@pytest.mark.parametrize(("name", "arguments"), ACTIVATIONS + FUNCTIONS + POSITIVE, ids=str)
def test_first_and_second_derivatives_match_finite_differences(torch_device, name, arguments):
    x = torch.tensor([-4.2, -1.3, -0.1, 0.2, 0.8, 2.7, 6.4], dtype=torch.float64)
    x = (x.abs() if (name, arguments) in POSITIVE else x).to(torch_device).requires_grad_()
    ours, _ = pair(name, arguments)
    assert gradcheck(ours, x, atol=1e-8, rtol=1e-6)
    assert gradgradcheck(ours, x, atol=1e-7, rtol=1e-5)


def slopes(function, values, device):
    x = torch.tensor(values, device=device, requires_grad=True)
    return torch.autograd.grad(function(x), x, torch.ones_like(x))[0].tolist()


def test_slopes_far_out(torch_device):
    far = [-math.inf, -3e38, 3e38, math.inf]
    for gated in (lw.gelu, lambda x: lw.gelu(x, "tanh"), lw.silu, lw.hardswish):
        assert slopes(gated, far, torch_device) == [0, 0, 1, 1]
    for ramp in (lw.softplus, lw.elu, lw.mish, lambda x: -lw.logsigmoid(-x)):
        assert slopes(ramp, far, torch_device) == [0, 0, 1, 1]
    for flat in (lw.sigmoid, lw.tanh, lw.erf, lw.round, lw.floor):
        assert slopes(flat, far, torch_device) == [0, 0, 0, 0]
    assert slopes(lw.sigmoid, [40.0], torch_device) == pytest.approx([math.exp(-40)], 1e-6, 0)


def test_a_tie_goes_to_x_in_clamp_and_is_shared_in_max(torch_device):
    for function in (lambda x: lw.clamp(x, 1, 2), lambda x: lw.clamp(lw.clamp(x, 1), max=2)):
        assert slopes(function, [0.0, 1, 2, 3], torch_device) == [0, 1, 1, 0]
    a, b = (torch.tensor(v, device=torch_device).requires_grad_() for v in ([1.0, 2, 3], [2.0]))
    assert_same_gradients(lw.max, torch.maximum, a, b)
    assert_same_gradients(lw.min, torch.minimum, a, b)


def test_relu_clamp_and_max_of_one_value_keep_their_own_ties(torch_device):
    both = lw.kernel(lambda x: lw.relu(x) + 2 * lw.clamp(x, 0) + 8 * lw.max(x, 0))
    assert slopes(both, [-1.0, 0, 1], torch_device) == [0, 6, 11]


def test_the_third_derivative_at_zero(torch_device):
    x = torch.zeros((), device=torch_device, requires_grad=True)
    y = lw.tanh(x)
    for _ in range(3):
        [y] = torch.autograd.grad(y, x, create_graph=True)
    assert y.item() == -2


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "shapes",
    [[(4, 5)] * 3, [(4, 1), (5,), (3, 1, 1)], [(4, 5), (), (1,)], [()] * 3, [(0, 2), (2,), ()]],
)
def test_operands_that_broadcast(torch_device, shapes, dtype):
    a, b, c = (leaf(shape, torch_device, dtype, seed) for seed, shape in enumerate(shapes))
    assert_same_gradients(lw.clamp, lambda a, b, c: a.maximum(b).minimum(c), a, b, c)
    assert_same_gradients(lw.where, torch.where, a.detach() > 0, b, c)
    assert_same_gradients(lw.fma, lambda a, b, c: a * b + c, a, b, c)
    assert_same_gradients(lw.lerp, lambda a, b, c: a + (b - a) * c, a, b, c)


def test_scalars_that_are_tensors(torch_device):
    x, slope = leaf((9, 4), torch_device), leaf((1,), torch_device, seed=1)
    assert_same_gradients(lw.leaky_relu, F.prelu, x, slope)
    assert_same_gradients(
        lambda x, value: lw.threshold(x, 0.2, value), lambda x, v: x.where(x > 0.2, v), x, slope
    )
    on_cpu = leaf((), "cpu")
    assert_same_gradients(lw.clamp, lambda x, low: x.clamp(low.to(x.device)), x, on_cpu)


def test_lists(torch_device):
    dtypes = torch.float32, torch.bfloat16, torch.float64, torch.float32
    x = [
        leaf(shape, torch_device, t)
        for shape, t in zip([(3, 2), (7,), (), (0,)], dtypes, strict=True)
    ]
    assert_same_gradients(lambda *x: lw.silu(x), lambda *x: [F.silu(t) for t in x], *x)
    assert lw.leaky_relu([], x[2]) == []


def test_an_unused_result_leaves_its_input_without_a_gradient(torch_device):
    x = [leaf((3,), torch_device, seed=k) for k in range(2)]
    lw.tanh([*x, torch.ones(2, device=torch_device)])[1].sum().backward()
    assert x[0].grad is None
    assert_close(x[1].grad, 1 - x[1].detach().tanh() ** 2)


@pytest.mark.parametrize("rounding", [None, "down", "stochastic"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.float8_e5m2])
def test_a_cast_passes_the_gradient_on(torch_device, dtype, rounding):
    x = leaf((64,), torch_device)
    y = lw.cast(x, dtype, rounding, seed=3)
    assert torch.equal(y.double(), lw.cast(x.detach(), dtype, rounding, seed=3).double())
    seed = leaf((64,), torch_device, seed=1).detach().to(dtype)
    assert torch.equal(torch.autograd.grad(y, x, seed)[0], seed.float())


def test_a_saturating_cast_is_a_clamp(torch_device):
    def cast(x):
        return lw.cast(lw.cast(x, "float8_e4m3fn", saturate=True), "float32")

    assert slopes(cast, [-449.0, -448, 1, 448, 1e9], torch_device) == [0, 1, 1, 1, 0]


def test_results_that_are_not_floats_need_no_gradient(torch_device):
    x = leaf((5,), torch_device)
    assert torch.equal(lw.cast(x, torch.int32), x.int())
    assert torch.equal(lw.isnan(x), x.isnan())


def test_where_and_cast_keep_no_values(torch_device):
    x = leaf((5,), torch_device)
    changed, mask = x * 1, x > 0
    y = lw.where(mask, changed, 0) + lw.cast(changed, "float64")
    changed.zero_()
    assert_close(torch.autograd.grad(y.sum(), x)[0], mask + 1.0)


def test_an_input_that_has_changed_is_noticed(torch_device):
    changed = leaf((5,), torch_device) * 1
    y = lw.gelu(changed)
    with torch.no_grad():
        lw.relu_(changed)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(("name", "arguments"), ACTIVATIONS, ids=str)
def test_in_place_twins(torch_device, name, arguments):
    def ours(x):
        y = x * 2
        part = y[1:]
        assert getattr(lw, name + "_")(part, *arguments) is part
        return y

    theirs = pair(name, arguments)[1]
    x = leaf((3, 8), torch_device)
    assert_same_gradients(ours, lambda x: torch.cat([x[:1] * 2, theirs(x[1:] * 2)]), x)


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf])
def test_norm(torch_device, order, per_tensor):
    def theirs(*x):
        norms = torch.stack([torch.linalg.vector_norm(t, order) for t in x])
        return norms if per_tensor else torch.linalg.vector_norm(norms, order)

    def ours(*x):
        return lw.norm(x, order, per_tensor)

    x = [leaf((2, 3), torch_device, torch.float64), leaf((4,), torch_device, torch.float64, 1)]
    assert gradgradcheck(ours, x)
    more = [torch.tensor(v).to(x[0].detach()).requires_grad_() for v in ([0, 0], [9, 0, -9])]
    assert_same_gradients(ours, theirs, *x, *more)


def test_a_high_norm_has_no_gradient_at_a_zero(torch_device):
    x = torch.tensor([0, 1e-3], device=torch_device, requires_grad=True)
    lw.norm(x, 16).backward()
    assert x.grad.tolist() == pytest.approx([0, 1], abs=1e-5)


def test_under_autocast(torch_device):
    def model(gelu):
        def run(x, weight, bias):
            with torch.autocast(torch.device(torch_device).type, torch.bfloat16):
                hidden = gelu(x @ weight)
                assert hidden.dtype == torch.bfloat16
                y = F.linear(hidden, weight, bias)
            return torch.autograd.grad(y.float().sum(), (x, weight, bias))

        return run

    inputs = [leaf(shape, torch_device, seed=k) for k, shape in enumerate([(4, 8), (8, 8), (8,)])]
    assert_close(model(lw.gelu)(*inputs), model(F.gelu)(*inputs), rtol=0.02, atol=0.05)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, y: lw.relu(x, out=y), ValueError, "relu: x requires grad, but out= is not"),
        (lambda x, y: lw.relu(y, out=x), ValueError, "relu: out requires grad"),
        (lambda x, y: lw.relu_([y, x]), ValueError, r"relu_: x\[1\] is a leaf"),
        (lambda x, y: lw.relu_([y, x[1:]]), ValueError, r"relu_: x\[1\] is a leaf"),
        (lambda x, y: lw.clamp_(y, x[:, None]), ValueError, r"clamp_: x has shape \(4,\), but"),
        (
            lambda x, y: lw.clamp_(y.int(), x),
            TypeError,
            "clamp_: x has dtype int32, but the result",
        ),
        (lambda x, y: lw.clamp(x), ValueError, "clamp: needs min or max"),
        (lambda x, y: lw.clamp(x, y[:3]), ValueError, r"clamp: min has shape \(3,\)"),
        (lambda x, y: lw.clamp([x, x], [y]), ValueError, "clamp: min has 1 tensors, but x has 2"),
        (lambda x, y: lw.hardtanh(x, 2, 1), ValueError, "hardtanh: min_val is 2, but"),
        (lambda x, y: lw.gelu(x, "fast"), ValueError, "gelu: approximate is 'fast'"),
        (lambda x, y: lw.gelu(x, fast=True), TypeError, "gelu: has no parameter named fast"),
        (lambda x, y: lw.threshold(x, 1), TypeError, "threshold: value is missing"),
        (lambda x, y: lw.relu([x, np.ones(2)]), TypeError, r"relu: x\[1\] is a ndarray"),
        (lambda x, y: lw.abs([x, y * 1j]), TypeError, r"abs: x\[1\] has dtype torch.complex64"),
        (lambda x, y: lw.bitcast(x, "int32"), ValueError, "bitcast: x requires grad, but"),
        (lambda x, y: lw.quantize(x, 1.0, 0, "int8"), ValueError, "quantize: x requires grad"),
        (lambda x, y: lw.quantize(y, x[3], 0, "int8"), ValueError, "quantize: scale requires grad"),
        (lambda x, y: lw.norm(x, out=y[0]), ValueError, "norm: .* out= is not differentiable"),
        (lambda x, y: torch.func.grad(lw.tanh)(y[0]), NotImplementedError, "tanh: .* torch.func"),
    ],
)
def test_what_has_no_gradient_is_refused_and_writes_nothing(torch_device, call, error, message):
    values = torch.tensor([-1.0, 2, -3, 4], device=torch_device)
    x, y = values.clone().requires_grad_(), values.clone()
    with pytest.raises(error, match=message):
        call(x, y)
    assert torch.equal(x, values)
    assert torch.equal(y, values)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_forward_mode_tangent_is_refused(torch_device):
    x = torch.ones(2, device=torch_device)
    with forward_ad.dual_level(), torch.no_grad():
        with pytest.raises(NotImplementedError, match="gelu: has no forward-mode derivative"):
            lw.gelu(forward_ad.make_dual(x, x))
        assert torch.equal(lw.relu(x), x)
    with pytest.raises((NotImplementedError, TypeError), match="gelu: "):
        torch.func.jvp(lw.gelu, (x,), (x,))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_mode_a_parameter_is_plain_memory(torch_device, mode):
    x = torch.nn.Parameter(torch.tensor([-1.0, 2], device=torch_device))
    with mode():
        assert not lw.relu(x).requires_grad
        assert lw.relu(x, out=x) is x
    assert x.tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("tracer", "trace"),
    [
        ("torch.jit.trace", lambda f, x: torch.jit.trace(f, x)),
        ("make_fx", lambda f, x: make_fx(f)(x)),
        ("make_fx", lambda f, x: make_fx(f, pre_dispatch=True)(x)),
    ],
)
def test_a_trace_that_would_miss_the_launch_is_refused(torch_device, tracer, trace, requires_grad):
    if tracer == "torch.jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch no longer has it")
    x = torch.tensor([-1.0, 2], device=torch_device, requires_grad=requires_grad)
    for call in lambda x: lw.gelu(x), lambda x: lw.relu_([x * 1])[0], lambda x: lw.norm(x):
        with pytest.raises(TypeError, match=f"is being traced by {tracer}"):
            trace(call, x)
    with FlopCounterMode(display=False):  # a mode that records no graph
        assert lw.relu(x).tolist() == [0, 2]


def test_a_function_has_a_signature():
    assert str(inspect.signature(lw.clamp)) == "(x, min=None, max=None, *, out=None)"
    assert str(inspect.signature(lw.hardtanh_)) == "(x, min_val=-1, max_val=1)"


def test_a_module_that_holds_a_function_can_be_copied():
    assert pickle.loads(pickle.dumps(lw.gelu)) is copy.deepcopy(lw.gelu) is lw.gelu
    assert lw.gelu.__name__ == "gelu"
    assert "Phi" in lw.gelu.__doc__
