"""Special values, types and gradients of the functions. `lanewise verify` sweeps their errors."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import lanewise as lw
from formulas import FLOATS
from gradients import assert_same_gradients, leaf
from support import assert_same_bits, put

NAN, INF = np.nan, np.inf
SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.25, -0.25, 2.0**24 - 1, -(2.0**40), INF, -INF, NAN]


def f32(*values):
    return np.array(values, np.float32)


def assert_within(found, exact, ulps):
    """Zeros, infinities and NaNs must be the very ones that `exact` rounds to."""
    found = np.asarray(found)
    with np.errstate(over="ignore"):
        rounded = exact.astype(found.dtype)
    special = ~np.isfinite(rounded) | (rounded == 0)
    assert_same_bits(found[special], rounded[special])
    assert (
        abs(found[~special] - exact[~special]) <= ulps * abs(np.spacing(rounded[~special]))
    ).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["sin", "cos", "log1p", "log2", "exp2"])
def test_special_values_and_the_largest_arguments(device, name, dtype):
    large = [1e6, 2.0**20 + 1, float.fromhex("0x1.f37c8ap95"), np.finfo(dtype).max]
    x = np.array([*SPECIAL, 1e-40, -1e-9, -140.5, *large], dtype)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble))
    assert_within(getattr(lw, name)(put(x, device)), exact, 3)


def test_a_large_angle_is_reduced_at_every_scope(device):
    @lw.kernel
    def waves(x, *, phase):
        return lw.sin(x) + lw.cos(x), lw.sin(lw.amax(x, axis=-1)), x + lw.sin(phase)

    x = f32(0, 1, 3e10, -5e30, 2, 0, 7, -9).reshape(2, 4)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        exact = np.sin(wide) + np.cos(wide), np.sin([[wide[0, 2]], [7]]), wide + np.sin(2.0**70)
    for phase in (2.0**70, put(f32(2.0**70), device)):
        for found, wanted in zip(waves(put(x, device), phase=phase), exact, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-6, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pow_has_the_special_cases_of_c(device, dtype):
    x = np.array(SPECIAL, dtype)
    with np.errstate(all="ignore"):
        exact = np.power(x[:, None].astype(np.longdouble), x.astype(np.longdouble))
    assert_within(lw.pow(put(x[:, None], device), put(x, device)), exact, 4)


def test_pow_takes_numbers_and_lists(device):
    x = put(f32(0, 1, 4, 9), device)
    assert_same_bits(lw.pow(x, 1.5), f32(0, 1, 8, 27))
    assert_same_bits(lw.pow(10, x), f32(1, 10, 1e4, 1e9))
    assert [y.numpy().tolist() for y in lw.pow([x, x], [2, 0.5])] == [[0, 1, 16, 81], [0, 1, 2, 3]]


def test_the_operator_is_pow_unless_the_exponent_makes_a_product_or_a_root(device):
    @lw.kernel
    def powers(x, *, three):
        return x**three, x**1.5, 2**x, x**x, x**3, x**0.5, x * 0.5**three

    values = np.float32([-0.0, -INF, *np.random.default_rng(0).uniform(0, 9, 99)])
    x = put(values, device)
    expected = lw.pow(x, 3), lw.pow(x, 1.5), lw.pow(2, x), lw.pow(x, x)
    with np.errstate(invalid="ignore"):
        expected += values * values * values, np.sqrt(values), values / 8
    for found, wanted in zip(powers(x, three=3), expected, strict=True):
        assert_same_bits(found, wanted)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_powers_of_integers_wrap(device, dtype):
    x = np.array([0, 1, -1, 2, 3, -7]).astype(dtype)[:, None]
    exponent = np.array([0, 1, 2, 5, 39, np.iinfo(dtype).max], dtype)
    assert_same_bits(lw.pow(put(x, device), put(exponent, device)), x**exponent)


def test_a_negative_power_of_an_integer(device):
    x = put(np.int32([1, -1, -1, 2, 0]), device)
    assert_same_bits(
        lw.pow(x, put(np.int32([-3, -3, -2, -1, -1]), device)), np.int32([1, -1, 1, 0, 0])
    )
    with pytest.raises(ValueError, match="pow: exponent is -1, but an integer's exponent must not"):
        lw.pow(x, -1)
    assert_same_bits(lw.pow(x, -1.0), f32(1, -1, -1, 0.5, INF))


@pytest.mark.parametrize("dtype", FLOATS[:5])
def test_the_exact_functions(device, dtype):
    wide = (
        f32(0.0, -0.0, 0.75, -0.75, 2.5, -3.5, 96, INF, -INF, NAN, -NAN).astype(dtype).astype("f")
    )
    x, largest = put(wide.astype(dtype), device), float(ml_dtypes.finfo(dtype).max)
    assert_same_bits(lw.trunc(x), np.trunc(wide).astype(dtype))
    assert_same_bits(lw.isinf(x), np.isinf(wide))
    assert_same_bits(lw.copysign(2, x), np.copysign(2, wide).astype(dtype))
    assert_same_bits(lw.copysign(x, -0.0), (-abs(wide)).astype(dtype))
    for given, (nan, high, low) in ((), (0, largest, -largest)), ((1, 2, 3.0), (1, 2, 3)):
        expected = np.where(np.isinf(wide), np.where(wide > 0, high, low), wide)
        expected[np.isnan(wide)] = nan
        assert_same_bits(lw.nan_to_num(x, *given), expected.astype(dtype))


def test_the_exact_functions_of_integers(device):
    values = np.array([-(2**62) - 1, 0, 3])
    x = put(values, device)
    assert_same_bits(lw.trunc(x), values)
    assert_same_bits(lw.nan_to_num(x, 0.5), values)
    assert_same_bits(lw.isinf(x), np.zeros(3, bool))
    assert_same_bits(lw.copysign(2, x), f32(-2, 2, 2))


def test_values_that_a_kernel_has_computed(device):
    @lw.kernel
    def computed(x):
        signs = lw.copysign(1, x / x), lw.copysign(1, -(x / x)), lw.copysign(1, -x)
        return *signs, lw.nan_to_num(x * x), math.trunc(x / -7)

    expected = [1, 1], [1, -1], [-1, -1], [0, 65504], [-0.0, -42]
    for found, wanted in zip(computed(put(np.float16([0, 300]), device)), expected, strict=True):
        assert_same_bits(found, np.float16(wanted))


def test_tails_keep_their_relative_accuracy(device):
    x = f32(-20, -50, -88, -95, -103, -200)
    power = np.exp(x.astype(np.float64))
    assert_within(lw.softplus(put(x, device)), np.log1p(power), 4)
    assert_within(lw.logsigmoid(put(-x, device)), -np.log1p(power), 4)
    assert_within(lw.mish(put(x, device)), x * np.tanh(np.log1p(power)), 4)
    x, beta = f32(-200.3, -77.7, 9), float(np.float32(0.3))
    assert_within(
        lw.softplus(put(x, device), beta), np.log1p(np.exp(beta * x.astype("d"))) / beta, 4
    )


def test_softplus_is_linear_past_its_threshold_and_never_overflows(device):
    x = f32(1.5, 100, 3e38, INF)
    assert_same_bits(lw.softplus(put(x, device), beta=2, threshold=2.5), x)
    assert_same_bits(lw.softplus(put(x[1:], device), beta=2, threshold=INF), x[1:])
    assert_same_bits(lw.softplus(put(-x[1:], device), beta=-2), -x[1:])


def test_gradients_of_both_operands(torch_device):
    x, y = leaf((7, 5), torch_device), leaf((5,), torch_device, seed=1)
    base = (x.detach().abs() + 0.1).requires_grad_()
    assert_same_gradients(lw.pow, torch.pow, base, y)
    assert_same_gradients(lw.copysign, torch.copysign, x, y)
    wide = [t.detach().double().requires_grad_() for t in (base[0], y)]
    wide[1].data[0] = 0
    assert gradcheck(lw.pow, wide) and gradgradcheck(lw.pow, wide)


def test_gradients_of_parameters(torch_device):
    x, one = leaf((9, 4), torch_device), leaf((1,), torch_device, seed=1)
    assert_same_gradients(lw.softplus, lambda x, beta: F.softplus(x * beta) / beta, x, one)
    assert_same_gradients(lw.elu, lambda x, alpha: x.where(x > 0, alpha * x.expm1()), x, one)


@pytest.mark.parametrize(
    "name", ["pow", "copysign", "nan_to_num", "log1p", "log2", "exp2", "sin", "elu", "softplus"]
)
def test_slopes_at_special_points_are_pytorchs(torch_device, name):
    points = torch.tensor([0.0, 1, -1, 2, -2, 0.5, INF, -INF], device=torch_device)
    inputs = [points]
    if name in ("pow", "copysign"):
        inputs = [t.flatten() for t in torch.meshgrid(points[:-2], points[:-2], indexing="ij")]

    def slopes(function):
        leaves = [t.clone().requires_grad_() for t in inputs]
        return torch.autograd.grad(function(*leaves).sum(), leaves, materialize_grads=True)

    theirs = getattr(torch, name, None) or getattr(F, name)
    assert_close(slopes(getattr(lw, name)), slopes(theirs), equal_nan=True)


@pytest.mark.parametrize("name", ["sin", "cos", "exp2", "softplus", "logsigmoid", "mish"])
def test_higher_derivatives(torch_device, name):
    formulas = {
        "softplus": lambda x: x.exp().log1p(),
        "logsigmoid": lambda x: -(-x).exp().log1p(),
        "mish": lambda x: x * x.exp().log1p().tanh(),
    }
    x = torch.tensor([-60, -9, -1, 0, 0.5, 4, 30], device=torch_device, requires_grad=True)
    wide = x.detach().double().requires_grad_()
    found, expected = getattr(lw, name)(x), (formulas.get(name) or getattr(torch, name))(wide)
    for _ in range(3):
        [found] = torch.autograd.grad(found.sum(), x, create_graph=True)
        [expected] = torch.autograd.grad(expected.sum(), wide, create_graph=True)
        assert_close(found.double(), expected, rtol=1e-5, atol=1e-6)
