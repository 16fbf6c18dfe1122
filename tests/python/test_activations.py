"""Values, types and errors of the activations. `lanewise verify` sweeps every input."""

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from formulas import EXACT, FLOAT8, FLOATS, INTEGERS, ROUNDED, evaluate, label
from support import assert_same_bits, put

NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


def samples(dtype):
    if np.dtype(dtype).itemsize == 1:
        return np.arange(256, dtype=np.uint8).view(dtype)
    special = [0.0, -0.0, NAN, INF, -INF, 0.25, -0.75, 1.5, -1.5, 3, -3, 6, 1000, -1000]
    return np.array([*special, *np.random.default_rng(0).normal(0, 3, 500)]).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS[:5])
@pytest.mark.parametrize("row", EXACT, ids=label)
def test_choosing_activations_are_exact(device, row, dtype):
    x = samples(dtype)
    found = getattr(lw, row[0])(put(x, device), *row[1])
    assert_same_bits(found, evaluate(row, x).astype(dtype))


@pytest.mark.parametrize("dtype", FLOAT8[1:])
def test_every_float8_keeps_its_values(device, dtype):
    x = samples(dtype)
    for row in (EXACT[0], EXACT[-1]):
        found = getattr(lw, row[0])(put(x, device), *row[1])
        assert_same_bits(found, evaluate(row, x).astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS[:5])
@pytest.mark.parametrize("row", ROUNDED, ids=label)
def test_smooth_activations_are_within_their_bounds(device, row, dtype):
    x = samples(dtype)
    found = getattr(lw, row[0])(put(x, device), *row[1]).numpy()
    assert found.dtype == dtype
    exact, found, limits = evaluate(row, x), found.astype(np.float64), ml_dtypes.finfo(dtype)
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(found[~finite], exact[~finite])
    x, exact, found = x[finite].astype(np.float64), exact[finite], found[finite]
    ulp = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, limits.minexp) - limits.nmant)
    # In float64 the formula here is itself off by a few ULP.
    allowed = ulp * {1: 1, 2: 1, 4: 4, 8: 8}[np.dtype(dtype).itemsize]
    if row[0] == "gelu":
        tail = abs(exact) * (1e-12 if dtype == np.float64 else 2**-15)
        allowed = np.where(x < -1, np.maximum(allowed, tail), allowed)
    assert (abs(found - exact) <= np.maximum(allowed, 1e-30)).all()


@pytest.mark.parametrize("row", EXACT + ROUNDED, ids=label)
def test_out_in_place_lists_and_kernels_agree(device, row):
    name, arguments, _ = row
    function, twin = getattr(lw, name), getattr(lw, name + "_")
    x = samples(np.float32)
    expected = function(put(x, device), *arguments)

    out = lw.empty(x.shape, device=device)
    assert function(put(x, device), *arguments, out=out) is out
    assert_same_bits(out, expected)
    changed = put(x, device)
    assert twin(changed, *arguments) is changed
    assert_same_bits(changed, expected)
    parts = function([put(part, device) for part in (x[:9], x[:0], x[9:])], *arguments)
    assert_same_bits(np.concatenate(parts), expected)
    assert function([], *arguments) == twin([], *arguments) == []

    @lw.kernel
    def traced(x):
        return function(x, *arguments)

    assert_same_bits(traced(put(x, device)), expected)


@pytest.mark.parametrize(
    ("name", "x", "arguments", "expected"),
    [
        ("clamp", f32(NAN, 1, 2), (-100, 100), f32(NAN, 1, 2)),
        ("hardsigmoid", f32(NAN), (), f32(NAN)),
        ("clamp", f32(-0.0), (0, 1), f32(-0.0)),
        ("clamp", f32(-2, 0, 6), (2, 1), f32(1, 1, 1)),
        ("clamp", np.array([1, 2, 3], np.int64), (1.5,), f32(1.5, 2, 3)),
        ("clamp", np.array([2**53 + 1]), (0,), np.array([2**53 + 1])),
        ("gelu", f32(-13.24, 10.5, 20.625), ("tanh",), f32(-0.0, 10.5, 20.625)),
        ("tanh", f32(46), (), f32(1)),
        ("hardswish", f32(3e38), (), f32(3e38)),
        ("relu", f32(-0.0, -1), (), f32(-0.0, 0)),
        ("leaky_relu", f32(-INF, INF), (0,), f32(-0.0, INF)),
        ("leaky_relu", f32(-3, 2), (), f32(np.float32(-3) * np.float32(0.01), 2)),
        ("hardtanh", f32(-3, 0.5, 2), (), f32(-1, 0.5, 1)),
        ("hardshrink", f32(-0.5, 0.5, 0.6), (), f32(0, 0, 0.6)),
        ("clamp", f32(1, -INF), (NAN, 2), f32(NAN, NAN)),
        ("clamp", f32(1, INF), (None, NAN), f32(NAN, NAN)),
        ("hardtanh", f32(1), (NAN, 2), f32(NAN)),
        ("threshold", f32(1), (NAN, 2), f32(NAN)),
        ("hardshrink", f32(1), (NAN,), f32(NAN)),
        ("sigmoid", np.array([0], np.int32), (), f32(0.5)),
        # The threshold is a float32, not the float16 1 that is nearest to it.
        ("threshold", np.array([1], np.float16), (0.9999, 7), np.array([1], np.float16)),
    ],
)
def test_cases_that_broke_other_libraries(device, name, x, arguments, expected):
    assert_same_bits(getattr(lw, name)(put(x, device), *arguments), expected)


@pytest.mark.parametrize("name", ["gelu", "silu", "hardswish", "softplus", "mish"])
def test_infinities_give_the_limit(device, name):
    assert getattr(lw, name)(put(f32(INF, -INF), device)).numpy().tolist() == [INF, 0]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_compare_exactly_with_any_bound(device, dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    values = [v for v in (low, low + 1, -7, -1, 0, 1, 6, 7, high - 1, high) if v >= low]
    x = put(np.array(values, dtype), device)

    def check(found, formula):
        assert found.dtype == np.dtype(dtype).name
        assert found.numpy().tolist() == [formula(v) for v in values]

    check(lw.relu(x), lambda v: max(v, 0))
    check(lw.hardtanh(x), lambda v: min(max(v, -1), 1))
    check(lw.abs(x), lambda v: v if v == low else abs(v))
    for t in (-(2**63), low - 1, low, -1, 0, 6, high - 1, high, high + 1, 2**64 - 1):
        if -(2**63) <= t < 2**64:
            check(lw.clamp(x, t), lambda v, t=t: min(max(v, t), high))
            check(lw.clamp(x, max=t), lambda v, t=t: max(min(v, t), low))
            check(lw.threshold(x, t, 5), lambda v, t=t: 5 if v <= t else v)
            check(lw.hardshrink(x, t), lambda v, t=t: 0 if abs(v) <= abs(t) else v)


def test_a_zero_dimensional_bound_does_not_wrap(device):
    x = put(np.array([-128, 0, 127], np.int8), device)
    low, high = (put(np.array(v), device) for v in (-1000, 256))
    assert_same_bits(lw.clamp(x, low, high), x)
    assert_same_bits(lw.threshold(x, low, 1), x)


def test_tensor_bounds_broadcast_and_promote(device):
    x = np.arange(12, dtype=np.int32).reshape(3, 4)
    low, high = f32(0.5, 2, NAN, 4), np.array([[3], [5], [100]], np.int16)
    found = lw.clamp(put(x, device), put(low, device), put(high, device))
    assert_same_bits(found, np.minimum(np.maximum(x, low), high).astype(np.float32))


def test_each_tensor_of_a_list_may_have_its_own_scalar(device):
    x = [put(f32(-4, 4), device), put(np.array([-4], np.float16), device)]
    assert [y.numpy().tolist() for y in lw.leaky_relu(x, [0.5, 2.0])] == [[-2, 4], [-8]]
    assert [y.numpy().tolist() for y in lw.clamp(x, [-1, -2], 3)] == [[-1, 3], [-2]]
    assert lw.leaky_relu(x[0], put(f32(0.25), device)).numpy().tolist() == [-1, 4]


def test_out_may_have_another_dtype(device):
    out = lw.empty((2,), "float64", device)
    assert lw.relu(put(np.array([-1, 2], np.int8), device), out=out).numpy().tolist() == [0, 2]


def test_every_function_takes_a_zero_dimensional_cpu_tensor_on_any_device(device):
    x, half = put(np.float32([0, 2]), device), np.array(0.5, np.float32)
    assert np.asarray(lw.max(x, half)).tolist() == [0.5, 2]
    assert np.asarray(lw.lerp(x, 4, half)).tolist() == [2, 3]
    assert np.asarray(lw.fma(x, half, 1)).tolist() == [1, 2]


def test_a_zero_dimensional_cpu_tensor_serves_on_any_device(device):
    x = put(f32(-1, 3), device)
    for two in (np.array(2.0), lw.asarray(2.0)):
        assert_same_bits(lw.clamp(x, max=two), f32(-1, 2))
        assert_same_bits(lw.leaky_relu(x, two), f32(-2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, y: lw.clamp(x, out=y), ValueError, "clamp: needs min or max"),
        (lambda x, y: lw.clamp_(y), ValueError, "clamp_: needs min or max"),
        (lambda x, y: lw.hardtanh(x, 2, 1, out=y), ValueError, "hardtanh: min_val is 2, but"),
        (lambda x, y: lw.hardtanh_([x, y], [0, 1.5], 1), ValueError, r"min_val\[1\] is 1.5"),
        (lambda x, y: lw.gelu(x, "fast", out=y), ValueError, "gelu: approximate is 'fast'"),
        (lambda x, y: lw.gelu_(y, "Tanh"), ValueError, "approximate is 'Tanh'"),
        (
            lambda x, y: lw.clamp(x, x.as_strided((3,), (1,)), out=y),
            ValueError,
            r"clamp: min has shape \(3,\), but x has shape \(4,\)",
        ),
        (
            lambda x, y: lw.clamp_(y, x.as_strided((2, 1), (1, 1))),
            ValueError,
            r"clamp_: x has shape \(4,\), but the result has shape \(2, 4\)",
        ),
        (
            lambda x, y: lw.relu(y.as_strided((3,), (1,)), out=y.as_strided((3,), (1,), 1)),
            ValueError,
            "relu: out overlaps x",
        ),
        (lambda x, y: lw.relu_(y.as_strided((4,), (0,))), ValueError, "relu_: x overlaps itself"),
        (lambda x, y: lw.relu_([x, y, y]), ValueError, r"x\[1\] overlaps x\[2\]"),
        (lambda x, y: lw.relu([x, x], out=[y]), ValueError, "out has 1 tensors, but x has 2"),
        (lambda x, y: lw.relu_([y, None]), TypeError, r"relu_: x\[1\] must be a tensor"),
        (lambda x, y: lw.relu([1.0, 2.0]), TypeError, r"relu: x\[0\] is a float"),
        (lambda x, y: lw.leaky_relu_(y, x), ValueError, "negative_slope has shape"),
        (lambda x, y: lw.clamp_(y, 2**70), ValueError, "clamp_?: min: the integer"),
        (lambda x, y: lw.relu(lw.cast(x, "bool"), out=y), TypeError, "relu: x has dtype bool"),
        (lambda x, y: lw.gelu_(lw.cast(x, "int32")), TypeError, "needs an explicit cast"),
        (
            lambda x, y: lw.threshold(lw.cast(x, "uint8"), 0, 256, out=y),
            ValueError,
            "threshold: value is 256, but must fit uint8",
        ),
    ],
)
def test_bad_calls_are_refused_and_write_nothing(device, call, error, message):
    values = f32(-1, 2, -3, 4)
    x, y = put(values, device), put(values, device)
    with pytest.raises(error, match=message):
        call(x, y)
    assert_same_bits(x, values)
    assert_same_bits(y, values)


def test_a_kernel_cannot_change_a_value_in_place(device):
    x = put(f32(1), device)
    with pytest.raises(TypeError, match="relu_: nothing changes in place"):
        lw.kernel(lambda x: lw.relu_(x))(x)
    with pytest.raises(TypeError, match="relu: takes no out="):
        lw.kernel(lambda x: lw.relu(x, out=x))(x)
