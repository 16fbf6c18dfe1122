import pickle

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from formulas import EXACT, ROUNDED, dequantize, evaluate, label, quantize
from support import assert_same_bits, put

CODES = [np.int8, np.uint8]


def all_codes(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


@pytest.mark.parametrize("source", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("dtype", CODES)
def test_quantize_rounds_to_even_and_clamps(device, dtype, source):
    special = [np.nan, np.inf, -np.inf, 3e38, -3e38, 65536, -0.0]
    x = np.array([*special, *np.arange(-700, 700) / 4]).astype(source)
    for scale, zero_point in [(0.5, 3), (0.3, np.iinfo(dtype).max), (1, np.iinfo(dtype).min)]:
        q = lw.quantize(put(x, device), scale, zero_point, dtype)
        assert (q.scale, q.zero_point) == (scale, zero_point)
        assert_same_bits(q.codes, quantize(x, scale, zero_point, dtype))


@pytest.mark.parametrize("dtype", CODES)
def test_dequantize(device, dtype):
    codes = all_codes(dtype)
    found = lw.dequantize(lw.Quantized(put(codes, device), 0.1, 100))
    assert_same_bits(found, dequantize(codes, 0.1, 100))


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("row", EXACT + ROUNDED, ids=label)
def test_an_activation_of_every_code(device, row, dtype):
    name, arguments, _ = row
    codes, own = all_codes(dtype), (0.0473, 100 if dtype == np.uint8 else -5)
    lowest = np.iinfo(dtype).min
    fixed = {"sigmoid": (1 / 256, lowest), "tanh": (1 / 128, lowest + 128)}.get(name, own)
    exact = evaluate(row, dequantize(codes, *own))
    x = lw.Quantized(put(codes, device), *own)

    y = getattr(lw, name)(x, *arguments)
    assert (y.scale, y.zero_point) == fixed
    assert_same_bits(y.codes, quantize(exact, *fixed, dtype))
    assert getattr(lw, name + "_")(x, *arguments) is x
    assert_same_bits(x.codes, quantize(exact, *own, dtype))


def test_out_brings_its_own_scale_or_none(device):
    codes = all_codes(np.int8)
    x, real = lw.Quantized(put(codes, device), 0.1, 7), dequantize(codes, 0.1, 7)
    out = lw.Quantized(lw.empty((256,), "uint8", device), 0.03, 1)
    for source in (x, put(real, device)):
        assert lw.abs(source, out=out) is out
        assert_same_bits(out.codes, quantize(abs(real), 0.03, 1, np.uint8))
    assert_same_bits(lw.abs(x, out=lw.empty((256,), device=device)), abs(real))
    assert lw.quantize(put(real, device), 0.1, 7, "int8", out=x.codes).codes is x.codes
    assert_same_bits(x.codes, codes)


@pytest.mark.parametrize("shape", [(5, 1, 1), (8,), (1,), ()])
def test_scales_that_broadcast(device, shape):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5, 3, 8), np.float32)
    scale, zero_point = np.array(rng.uniform(0.01, 0.1, shape)), rng.integers(-20, 20, shape)
    q = lw.quantize(put(x, device), put(scale, device), put(zero_point, device), "int8")
    codes = quantize(x, scale, zero_point, np.int8)
    real = dequantize(codes, scale, zero_point)
    assert_same_bits(q.codes, codes)
    assert_same_bits(lw.dequantize(q), real)
    y = lw.abs(q)
    assert y.scale is q.scale
    assert_same_bits(y.codes, quantize(abs(real), scale, zero_point, np.int8))
    assert_same_bits(lw.tanh(q).codes, quantize(np.tanh(real), 1 / 128, 0, np.int8))


def test_a_list_mixes_types_and_scales(device):
    parts = [
        (all_codes(np.int8), 0.05, -3),
        (all_codes(np.uint8).reshape(-1, 2), np.array([0.02, 0.07], np.float32), 128),
        (all_codes(np.int8)[:0], 1.0, 0),
    ]
    for chosen in (parts, parts[::2], parts[:1]):
        x = [
            lw.Quantized(put(codes, device), put(scale, device) if np.ndim(scale) else scale, zero)
            for codes, scale, zero in chosen
        ]
        for part, y, real in zip(chosen, lw.relu(x), lw.dequantize(x), strict=True):
            assert_same_bits(real, dequantize(*part))
            assert_same_bits(y.codes, np.maximum(part[0], part[2]))
    assert [y.zero_point for y in lw.sigmoid(x * 2)] == [-128, -128]


def test_quantize_takes_a_scale_for_all_or_for_each(device):
    x = [put(np.array([2, 4], np.float32), device)] * 2
    for scale, expected in [(2.0, [[2, 3], [2, 3]]), ([2.0, 0.5], [[2, 3], [5, 9]])]:
        found = lw.quantize(x, scale, 1, "uint8")
        assert [q.codes.numpy().tolist() for q in found] == expected
        assert [lw.dequantize(q).numpy().tolist() for q in found] == [[2, 4]] * 2
    assert lw.quantize([], 1.0, 0, "int8") == lw.dequantize([]) == []


def test_a_kernel_dequantizes_on_load_and_quantizes_on_store(device):
    @lw.kernel
    def residual(x, skip, *, gain, large):
        lw.raise_if(x > 5, large)
        return x * gain + skip, x

    a, b = all_codes(np.int8).reshape(-1, 4), all_codes(np.uint8).reshape(-1, 4)
    channels = np.array([0.1, 0.2, 0.3, 0.4], np.float32)
    x, skip = lw.Quantized(put(a, device), 0.1, 2), lw.Quantized(put(b, device), 0.05, 9)
    out = lw.Quantized(lw.empty(a.shape, "int8", device), put(channels, device), -1)
    large = put(np.zeros((), np.float32), device)
    total, real = residual(x, skip, gain=2.0, large=large, out=(out, None))
    assert total is out
    assert large.numpy() == 1
    assert_same_bits(real, dequantize(a, 0.1, 2))
    expected = dequantize(a, 0.1, 2) * 2 + dequantize(b, 0.05, 9)
    assert_same_bits(out.codes, quantize(expected, channels, -1, np.int8))


def test_quantization_traces(device):
    @lw.kernel
    def rounded(x, *, scale):
        q = lw.quantize(x, scale, 3, "int8")
        return lw.dequantize(q), lw.sigmoid(q).codes

    x = np.linspace(-20, 20, 99, dtype=np.float32)
    real, codes = rounded(put(x, device), scale=0.1)
    expected = dequantize(quantize(x, 0.1, 3, np.int8), 0.1, 3)
    assert_same_bits(real, expected)
    assert_same_bits(codes, quantize(evaluate(ROUNDED[-2], expected), 1 / 256, -128, np.int8))
    with pytest.raises(ValueError, match="scale is -1, but must be positive"):
        rounded(put(x, device), scale=-1.0)


def test_it_pickles():
    q = pickle.loads(pickle.dumps(lw.Quantized(all_codes(np.uint8), 0.5, 4)))
    assert_same_bits(lw.dequantize(q), dequantize(all_codes(np.uint8), 0.5, 4))


@pytest.mark.parametrize(
    ("scale", "zero_point", "error", "message"),
    [
        *[(s, 0, ValueError, "scale is") for s in (0, -1.0, np.nan, np.inf, 1e-50, 1e39)],
        *[(1.0, z, ValueError, r"zero_point is .* \[0, 255\]") for z in (-1, 256, 2**63)],
        *[(np.array([1, s]), 0, ValueError, "scale has a bad") for s in (0, -1, np.nan, 1e39)],
        *[(1.0, np.array([0, z]), ValueError, "zero_point has a bad") for z in (-1, 256, 2**32)],
        (1.0, 0.5, TypeError, "zero_point has dtype float64, but must be an integer"),
        (1.0, np.zeros(2), TypeError, "zero_point has dtype float64"),
        ("1", 0, TypeError, "scale is a str"),
        (np.ones(3), 0, ValueError, r"scale has shape \(3,\), but"),
        (1.0, np.zeros((2, 1), int), ValueError, r"zero_point has shape \(2, 1\), but"),
    ],
)
def test_a_bad_scale_or_zero_point_is_refused(device, scale, zero_point, error, message):
    given = [put(v, device) if isinstance(v, np.ndarray) else v for v in (scale, zero_point)]
    codes = put(np.array([8, 9], np.uint8), device)
    with pytest.raises(error, match="Quantized: " + message):
        lw.Quantized(codes, *given)
    if device != "cpu" and "has a bad" in message:
        return  # quantize does not wait to see it
    with pytest.raises(error, match="quantize: " + message):
        lw.quantize(put(np.ones(2, np.float32), device), *given, "uint8", out=codes)
    assert codes.numpy().tolist() == [8, 9]


def test_a_bad_scale_that_quantize_does_not_wait_for_decodes_to_nan(device):
    if device == "cpu":
        pytest.skip("the host's tensors are checked")
    x = put(np.array([0, 3, -3], np.float32), device)
    scales = np.array([2, 0, -2, np.nan, np.inf, 2], np.float32)
    zero_points = np.array([1, 1, 1, 1, 1, 128], np.int32)
    expected = np.array([[0, 4, -4]] + 5 * [3 * [np.nan]])
    for scale, zero_point, values in zip(scales, zero_points, expected, strict=True):
        given = [put(np.array(v), device) for v in (scale, zero_point)]
        q = lw.quantize(x, *given, "int8")
        np.testing.assert_array_equal(lw.dequantize(q).numpy(), values)
        # New codes have a good scale, and no code for NaN.
        gates = np.nan_to_num(np.round(256 / (1 + np.exp(-values))) / 256)
        np.testing.assert_array_equal(lw.dequantize(lw.sigmoid(q)).numpy(), gates)
    rows = put(np.tile(np.array([0, 3, -3], np.float32), (6, 1)), device)
    q = lw.quantize(rows, *(put(v[:, None], device) for v in (scales, zero_points)), "int8")
    assert q.codes.numpy()[:4].tolist() == [[1, 3, -1], [1, 127, -128], [1, -1, 3], [1, 1, 1]]
    np.testing.assert_array_equal(lw.kernel(lambda v: v + 0)(q).numpy(), expected)


def test_other_bad_calls(device):
    x, codes = put(np.ones(2, np.float32), device), put(np.array([8, 9], np.uint8), device)
    q = lw.Quantized(codes, 1.0, 0)
    for call, error, message in [
        (lambda: lw.Quantized(x, 1.0, 0), TypeError, "dtype is float32, but must be int8 or"),
        (lambda: lw.quantize(x, 1.0, 0, "int16"), TypeError, "quantize: the codes' dtype is int16"),
        (lambda: lw.quantize(x, 1.0, 0, "int8", out=codes), TypeError, "out has dtype uint8"),
        (lambda: lw.quantize([x, x], [1.0], 0, "int8"), ValueError, "scale has 1 entries"),
        (lambda: lw.quantize([x, x], [1, 0], 0, "int8"), ValueError, r"x\[1\]: scale is 0"),
        (lambda: lw.dequantize(codes), TypeError, "dequantize: x must be Quantized"),
        (lambda: lw.relu_([q, x]), TypeError, r"x\[1\] is a .*Tensor, but must be a Quantized"),
        (lambda: lw.relu(q, out=codes), TypeError, "relu: out has dtype uint8"),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert codes.numpy().tolist() == [8, 9]
