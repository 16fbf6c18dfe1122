"""Block formats, against NumPy, gfloat and torchao. The verifier sweeps their numbers."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw
from support import assert_same_bits, put, scalar

f32, e4m3, e5m2 = np.float32, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
e2m1, e8m0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
LARGEST = np.finfo(f32).max

#: The codes' type, the largest code, and the length of a run.
FORMATS = {
    "mxfp8": (e4m3, 448, 32),
    "mxfp8_e5m2": (e5m2, 57344, 32),
    "mxfp4": (e2m1, 6, 32),
    "nvfp4": (e2m1, 6, 16),
    "fp8": (e4m3, 448, 128),
    "fp8_e5m2": (e5m2, 57344, 128),
    "int8": (np.int8, 127, 128),
}
KINDS = [(name, None) for name in FORMATS] + [("fp8", "row"), ("fp8", (128, 128)), ("int8", (4, 8))]


def reference(x, format, block=None):
    """Codes, scales, the tensor's scale and the decoded values, for finite numbers."""
    dtype, largest, run = FORMATS[format]
    x, largest = x.astype(f32), f32(largest)
    sides = {-1: max(x.shape[-1], 1) if block == "row" else block or run}
    sides = {-2: block[0], -1: block[1]} if isinstance(block, tuple) else sides
    peaks = abs(x)
    for axis, side in sides.items():
        peaks = np.maximum.reduceat(peaks, np.arange(0, x.shape[axis], side), axis)

    def spread(values):
        for axis, side in sides.items():
            values = values.take(np.arange(x.shape[axis]) // side, axis)
        return values

    outer = None
    if format.startswith("mx"):
        exponents = np.frexp(peaks)[1] - np.frexp(largest)[1]
        steps = np.ldexp(f32(1), np.where(peaks == 0, -127, exponents.clip(-127)))
        scales, scaled = steps.astype(e8m0), x / spread(steps)
    elif format == "nvfp4":
        gain = f32(2688) / peaks.max()
        outer = np.array(1 / gain)
        scales = (peaks * (gain * f32(1 / 6))).astype(e4m3)
        with np.errstate(divide="ignore", over="ignore"):
            scaled = x * spread(np.minimum(1 / (scales.astype(f32) * outer), LARGEST))
    else:
        scales = np.maximum(peaks / largest, f32(2**-126))
        scaled = x * spread(1 / scales)
    codes = (np.rint(scaled) if format == "int8" else scaled).clip(-largest, largest).astype(dtype)
    values = codes.astype(f32) * spread(scales.astype(f32))
    return codes, scales, outer, values if outer is None else values * outer


def assert_is(q, x, format, block=None):
    codes, scales, outer, values = reference(x, format, block)
    assert (q.format, q.shape) == (format, x.shape)
    assert_same_bits(q.codes, codes)
    assert_same_bits(q.scales, swizzled(scales) if q.scale_layout == "swizzled" else scales)
    assert q.tensor_scale is None if outer is None else float(q.tensor_scale) == outer
    assert_same_bits(lw.dequantize(q), values)


def swizzled(scales):
    scales = scales.reshape(-1, scales.shape[-1])
    r, c = np.indices(scales.shape)
    n = -(-scales.shape[1] // 4)
    flat = np.zeros(-(-len(scales) // 128) * n * 512 * scales.itemsize, np.uint8).view(scales.dtype)
    flat[512 * (r // 128 * n + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales
    return flat


def random(*shape, dtype=f32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return (rng.standard_normal(shape) * np.exp2(rng.integers(-6, 6, (*shape[:-1], 1)))).astype(
        dtype
    )


def as_bytes(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


@pytest.mark.parametrize(("format", "block"), KINDS)
def test_a_list_of_ragged_and_transposed_tensors(device, format, block):
    xs = [random(130, 257), random(70, 3).T, random(2, 5, 1)]
    for q, x in zip(
        lw.quantize_blocks([put(x, device) for x in xs], format, block=block), xs, strict=True
    ):
        assert_is(q, x, format, block)
        assert q.codes.strides[-1] == 1


def test_a_large_transposed_input(device):
    xs = [random(3, 32), random(301, 250).T]
    given = [put(x, device) for x in xs]
    for q, x in zip(lw.quantize_blocks(given, "mxfp4"), xs, strict=True):
        assert_is(q, x, "mxfp4")
    assert_is(lw.quantize_blocks(given[1], "mxfp4"), xs[1], "mxfp4")


@pytest.mark.parametrize("layout", ["swizzled", "column_major"])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8"])
def test_scale_layouts(device, format, layout):
    xs = [random(256, 512), random(3, 50, 300), random(40)]
    given = [put(x, device) for x in xs]
    fused = lw.kernel(lambda x: lw.quantize_blocks(x, format, scale_layout=layout))
    for qs in lw.quantize_blocks(given, format, scale_layout=layout), fused(given):
        for q, x in zip(qs, xs, strict=True):
            assert q.scale_layout == layout
            assert_is(q, x, format)
        if layout == "column_major":
            assert qs[1].scales.strides == (50, 1, 150)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", ["plain", "swizzled"])
def test_empty_tensors_and_lists(format, layout):
    assert lw.quantize_blocks([], format) == []
    for shape in (0, 64), (3, 0):
        q = lw.quantize_blocks(torch.empty(shape), format, scale_layout=layout)
        assert q.scales.numel() == 0
        assert lw.dequantize(q).shape == shape


@pytest.mark.parametrize(
    ("rule", "scales", "values"),
    [("floor", [127, 126], [448, 224]), ("rceil", [128, 127], [512, 256])],
)
def test_the_rules_of_mx_differ_just_below_a_power_of_two(device, rule, scales, values):
    x = np.zeros((2, 32), f32)
    x[:, 0] = 500, 255.9
    q = lw.quantize_blocks(put(x, device), "mxfp8", scale_rule=rule)
    assert q.scales.numpy().view(np.uint8).ravel().tolist() == scales
    assert lw.dequantize(q).numpy()[:, 0].tolist() == values


def test_blocks_of_zeros_and_short_ones_come_back_exactly(device):
    corner, rows = np.zeros((130, 200), f32), np.zeros((3, 13), f32)
    corner[-1, -1] = 448
    rows[0], rows[2] = 448 / 2.0 ** np.arange(13), -7
    for x, block, shape in (corner, (128, 128), (2, 2)), (rows, "row", (3, 1)), (rows, 128, (3, 1)):
        q = lw.quantize_blocks(put(x, device), "fp8", block=block)
        assert q.scales.shape == shape and np.isfinite(q.scales.numpy()).all()
        assert_same_bits(lw.dequantize(q), x)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_extremes_and_blocks_that_are_not_finite(device, format):
    x = np.ones((6, 16), f32)
    x[0], x[1], x[2] = 0, 2**-149, LARGEST
    x[3:, 5] = np.nan, np.inf, -np.inf
    q = lw.quantize_blocks(put(x, device), format)
    y = lw.dequantize(q).numpy()
    assert not y[0].any()
    assert np.isfinite(y[:3]).all()
    assert (y[2] > LARGEST * 0.7).all()
    assert np.isnan(y[3:]).all()
    assert not q.codes.numpy()[3:].view(np.uint8).any()


def test_a_finite_input_decodes_to_a_finite_value(device):
    q = lw.quantize_blocks(put(np.array([LARGEST, -LARGEST]), device), "mxfp8", scale_rule="rceil")
    assert lw.dequantize(q).numpy().tolist() == [LARGEST, -LARGEST]


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "int8"])
def test_stochastic_rounding_is_unbiased_and_ignores_the_layout(device, format):
    x = np.tile(np.linspace(-1.4, 1.4, 32, dtype=f32), (2000, 1))

    def rounded(x, seed):
        q = lw.quantize_blocks(put(x, device), format, rounding="stochastic", seed=seed)
        return lw.dequantize(q).numpy()

    y = rounded(x, 2**63 + 1)
    assert abs(y.mean(0) - x[0]).max() < 4 * y.std(0).max() / np.sqrt(len(x))
    assert_same_bits(rounded(np.asfortranarray(x), 2**63 + 1), y)
    assert (rounded(x, 2) != y).any()


def test_the_tensor_scale_may_be_given(device):
    x = random(4, 32)
    peaks = abs(x).reshape(4, 2, 16).max(-1)

    def quantize(x, *, given):
        return lw.quantize_blocks(x, "nvfp4", tensor_scale=given)

    for call in quantize, lw.kernel(quantize):
        qs = [call(put(x, device), given=given) for given in (0.25, scalar(0.25, device))]
        qs += call([put(x, device)] * 2, given=[0.25, 2.0])
        for q, given in zip(qs, [0.25, 0.25, 0.25, 2], strict=True):
            assert_same_bits(q.scales, (peaks * (1 / given * f32(1 / 6))).astype(e4m3))
            assert float(q.tensor_scale) == given
    x[0] = 0
    for bad in 0, -1, np.inf, np.nan:
        q = lw.quantize_blocks(put(x, device), "nvfp4", tensor_scale=scalar(bad, device))
        y = lw.dequantize(q).numpy()
        assert np.isnan(y[1:]).all()
        assert not y[0].any() if bad == 0 else np.isnan(y[0]).all()


@pytest.mark.parametrize(("format", "block"), KINDS)
def test_a_kernel_returns_blocks_and_reads_them(device, format, block):
    @lw.kernel
    def normed(x, weight):
        y = lw.rms_norm(x, weight)
        return y, lw.quantize_blocks(y, format, block=block)

    @lw.kernel
    def accumulate(q, total, *, count):
        lw.assign(total, total + q)
        lw.assign(count, count + 1)

    x, weight = put(random(9, 301), device), put(random(301), device)
    y, q = normed(x, weight)
    assert_is(q, y.numpy(), format, block)
    count, before = scalar(0, device), x.numpy().copy()
    accumulate(q, x, count=count)
    assert_same_bits(x, before + reference(y.numpy(), format, block)[3])
    assert float(count) == 1


@pytest.mark.parametrize(
    ("format", "width"), [("fp8", 2064), ("mxfp4", 16384), ("nvfp4", 48), ("mxfp8", 40016)]
)
def test_a_norm_of_whole_vectors_is_quantized(device, format, width):
    @lw.kernel
    def normed(x, weight):
        y = lw.cast(lw.rms_norm(x, weight), "bfloat16")
        return y, lw.quantize_blocks(y, format)

    x, weight = (
        put(each.astype(ml_dtypes.bfloat16), device) for each in (random(5, width), random(width))
    )
    y, q = normed(x, weight)
    assert_same_bits(y, lw.rms_norm(x, weight))
    assert_is(q, y.numpy(), format)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
def test_blocks_within_one_kernel(device, format):
    @lw.kernel
    def round_trip(joint):
        return lw.dequantize(lw.quantize_blocks(lw.swiglu(joint), format))

    @lw.kernel
    def from_parts(codes, scales, outer=None):
        return lw.dequantize(lw.Blocks(codes, scales, format, tensor_scale=outer))

    joint = put(random(5, 512), device)
    y = lw.swiglu(joint)
    values = reference(y.numpy(), format)[3]
    assert_same_bits(round_trip(joint), values)
    q = lw.quantize_blocks(y, format)
    assert_same_bits(from_parts(q.codes, q.scales, q.tensor_scale), values)


def test_scales_by_row_within_a_kernel_must_have_one_element_for_each_row(device):
    @lw.kernel
    def by_row(codes, scales):
        return lw.dequantize(lw.Blocks(codes, scales, "int8", block="row"))

    codes, scales = put(np.ones((2, 2), np.int8), device), np.array([[2], [3]], f32)
    assert by_row(codes, put(scales, device)).numpy().tolist() == [[2, 2], [3, 3]]
    for bad in scales[:, 0], np.ones((2, 2), f32):
        with pytest.raises(ValueError, match=r"by_row: scales has shape .* a last axis of size 1"):
            by_row(codes, put(bad, device))


def test_a_kernel_takes_several_kinds_of_codes_at_once():
    xs = [random(3, 64, seed=seed) for seed in range(2)]
    a = lw.quantize_blocks(xs, "nvfp4", scale_layout="swizzled")
    b = lw.quantize_blocks(xs[0], "int8", block="row")
    c = lw.Quantized(np.arange(64, dtype=np.int8), np.full(64, 0.5, f32), 0)
    found = lw.kernel(lambda a, b, c, *, gain: a + b + c * gain)(a, b, c, gain=2.0)
    for y, x in zip(found, xs, strict=True):
        wanted = reference(x, "nvfp4")[3] + reference(xs[0], "int8", "row")[3]
        assert_same_bits(y, wanted + np.arange(64, dtype=f32))


@pytest.mark.parametrize("layout", ["plain", "swizzled", "column_major"])
def test_out_is_written_whole(device, layout):
    x = random(5, 70)
    out = lw.quantize_blocks(put(x * 3, device), "nvfp4", scale_layout=layout)
    lw.cast(put(np.ones(out.scales.shape, f32), device), e4m3, out=out.scales)
    assert lw.quantize_blocks(put(x, device), "nvfp4", scale_layout=layout, out=out) is out
    assert_is(out, x, "nvfp4")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
def test_pytorchs_tensors_keep_an_odd_width(torch_device, format):
    x = random(3, 33)
    given = torch.tensor(x, device=torch_device)
    fused = lw.kernel(lambda x: lw.quantize_blocks(x, format))
    for q in lw.quantize_blocks(given, format), fused(given), fused([given])[0]:
        assert q.codes.shape == (3, 33 if format == "fp8" else 17)
        if format != "fp8":
            assert q.codes.dtype == torch.float4_e2m1fn_x2
            assert not (as_bytes(q.codes)[:, -1] >> 4).any()
        loaded = lw.Blocks(q.codes, q.scales, format, tensor_scale=q.tensor_scale, shape=x.shape)
        for each in q, loaded, copy.copy(q):
            assert_same_bits(lw.dequantize(each).cpu(), reference(x, format)[3])


def test_blocks_are_pickled():
    x = random(3, 70)
    q = lw.quantize_blocks(x, "fp8", block=(2, 32), scale_layout="swizzled")
    loaded = pickle.loads(pickle.dumps(q))
    assert loaded.block == (2, 32)
    assert_is(loaded, x, "fp8", (2, 32))


def test_a_compiled_function_may_use_blocks():
    fused = lw.kernel(lambda x: lw.quantize_blocks(x * 2, "mxfp8", scale_layout="swizzled"))
    x = random(3, 64)
    compiled = torch.compile(lambda x: lw.dequantize(fused(x + x)) + 1, backend="eager")
    assert_same_bits(compiled(torch.tensor(x)), reference(x * 4, "mxfp8")[3] + 1)


def test_quantization_is_captured_in_a_graph(torch_device):
    if torch_device == "cpu":
        pytest.skip("needs CUDA")

    def both(x):
        affine = lw.quantize(x, x.abs().amax(-1, keepdim=True) / 127, 0, "int8")
        blocks = lw.quantize_blocks(x, "nvfp4", scale_layout="swizzled")
        return lw.dequantize(affine), lw.dequantize(blocks)

    x = torch.ones(5, 64, device=torch_device)
    both(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        affine, blocks = both(x)
    x.copy_(torch.tensor(random(5, 64)))
    graph.replay()
    assert torch.equal(affine, both(x)[0])
    assert_same_bits(blocks.cpu(), reference(random(5, 64), "nvfp4")[3])


def test_no_gradient_is_lost_unnoticed():
    x = torch.ones(2, 32, requires_grad=True)
    with pytest.raises(ValueError, match="quantize_blocks: x requires grad"):
        lw.quantize_blocks(x, "mxfp8")
    with pytest.raises(ValueError, match="x requires grad"):
        lw.kernel(lambda x: lw.quantize_blocks(x, "mxfp8"))(x)


# Peers


@pytest.mark.parametrize(
    ("format", "theirs"),
    [("mxfp8", "mxfp8_e4m3"), ("mxfp8_e5m2", "mxfp8_e5m2"), ("mxfp4", "mxfp4_e2m1")],
)
def test_mx_agrees_with_gfloat(format, theirs):
    x = random(40, 32, dtype=ml_dtypes.bfloat16).astype(f32)  # few bits, and so many ties
    x[0], x[1], x[2] = 0, x[1] * f32(2**-130), x[2] * f32(2**100)
    gfloat = pytest.importorskip("gfloat")
    info = getattr(pytest.importorskip("gfloat.formats"), f"format_info_{theirs}")
    wanted = [
        gfloat.quantize_block(info, row.astype(float), gfloat.compute_scale_amax) for row in x
    ]
    np.testing.assert_array_equal(lw.dequantize(lw.quantize_blocks(x, format)), wanted)


@pytest.mark.parametrize("rule", ["floor", "rceil"])
@pytest.mark.parametrize(
    ("format", "dtype"),
    [("mxfp8", "float8_e4m3fn"), ("mxfp8_e5m2", "float8_e5m2"), ("mxfp4", "float4_e2m1fn_x2")],
)
def test_mx_agrees_with_torchao(format, dtype, rule):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = torch.tensor(random(200, 160)).bfloat16()
    mode = mx.ScaleCalculationMode[rule.upper()]
    for layout in "plain", "swizzled":
        scales, codes = mx.to_mx(x, getattr(torch, dtype), 32, mode, layout == "swizzled")
        q = lw.quantize_blocks(x, format, scale_rule=rule, scale_layout=layout)
        assert torch.equal(as_bytes(q.codes), as_bytes(codes))
        assert torch.equal(as_bytes(q.scales).ravel(), as_bytes(scales).ravel())


def test_nvfp4_agrees_with_torchao_but_for_near_ties():
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = torch.tensor(random(200, 160))
    q = lw.quantize_blocks(x, "nvfp4")
    scales, codes = nvfp4.nvfp4_quantize(x, 16, x.abs().max() / 2688)
    assert torch.equal(as_bytes(q.scales), as_bytes(scales))
    assert (as_bytes(q.codes) != codes).sum() <= 2


# Refusals

X = np.ones((2, 64), f32)
CODES, SCALES = np.zeros((2, 64), e4m3), np.ones((2, 2), e8m0)


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("mxfp6", {}, ValueError, "format is 'mxfp6', but must be one of 'mxfp8', "),
        ("mxfp8", {"block": 16}, ValueError, "block is 16, but mxfp8 has runs of 32"),
        ("fp8", {"block": 100}, ValueError, "block has a side of 100"),
        ("fp8", {"block": 1}, ValueError, "block is 1, but must be"),
        ("fp8", {"block": "column"}, ValueError, "block is 'column'"),
        ("mxfp8", {"scale_rule": "even"}, ValueError, "scale_rule is 'even'"),
        ("fp8", {"scale_rule": "rceil"}, ValueError, "fp8 is no MX format"),
        ("mxfp8", {"scale_layout": "tiled"}, ValueError, "scale_layout is 'tiled'"),
        ("mxfp8", {"rounding": "up"}, ValueError, "rounding is 'up', but must be"),
        ("mxfp8", {"rounding": "stochastic", "seed": 0.5}, TypeError, "seed is a number of type"),
        ("mxfp8", {"tensor_scale": 1.0}, ValueError, "tensor_scale is given, but mxfp8 has none"),
        ("mxfp4", {}, ValueError, "out is mxfp8 by 32 with plain scales, but the result is mxfp4"),
        ("mxfp8", {"x": X[:1]}, ValueError, r"out has shape \(2, 64\), but the result has"),
        ("mxfp8", {"x": [X]}, ValueError, "out must have one Blocks for each tensor"),
        ("mxfp8", {"x": X.astype(float)}, TypeError, "x has dtype float64, but must be a float of"),
        ("mxfp8", {"x": X.astype(np.int32)}, TypeError, "x has dtype int32"),
        ("mxfp8", {"out": CODES}, TypeError, "out is a ndarray, but must be Blocks"),
        ("nvfp4", {"tensor_scale": 0.0, "out": None}, ValueError, "tensor_scale is 0, but must"),
        ("fp8", {"x": [X, X[0]], "block": (2, 2), "out": None}, ValueError, r"x\[1\] has shape"),
        ("fp8", {"x": [X, "x"], "out": None}, TypeError, r"x\[1\] is a str"),
    ],
)
def test_a_bad_call_is_refused_and_writes_nothing(format, options, error, message):
    out = lw.Blocks(CODES.copy(), SCALES.copy(), "mxfp8")
    with pytest.raises(error, match=f"quantize_blocks: .*{message}"):
        lw.quantize_blocks(format=format, **({"x": X, "out": out} | options))
    assert_same_bits(out.codes, CODES)
    assert_same_bits(out.scales, SCALES)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"scales": SCALES[:, :1]},
            ValueError,
            r"scales has shape \(2, 1\), but .* needs \(2, 2\)",
        ),
        ({"scales": SCALES[:1]}, ValueError, r"scales has shape \(1, 2\)"),
        ({"scale_layout": "swizzled"}, ValueError, r"needs \(512,\)"),
        ({"scales": X[:, :2]}, TypeError, "scales has dtype float32, but mxfp8 needs float8_e8m0"),
        ({"codes": X}, TypeError, "codes has dtype float32, but mxfp8 needs float8_e4m3fn"),
        ({"codes": [CODES]}, TypeError, "codes must be one tensor"),
        ({"tensor_scale": X[0, :1]}, ValueError, "tensor_scale is given, but mxfp8 has none"),
        ({"shape": (2, 63)}, ValueError, r"shape is \(2, 63\), but codes has shape \(2, 64\)"),
        (
            {"format": "nvfp4", "codes": X.astype(e2m1), "scales": CODES[:, :4]},
            TypeError,
            "tensor_scale is missing",
        ),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_refused(options, error, message):
    with pytest.raises(error, match=f"Blocks: .*{message}"):
        lw.Blocks(**({"codes": CODES, "scales": SCALES, "format": "mxfp8"} | options))


def test_other_refusals():
    q = lw.Blocks(CODES, SCALES, "mxfp8")
    with pytest.raises(ValueError, match=r"dequantize: x\[1\] is fp8 by 128 .* x\[0\] is mxfp8"):
        lw.dequantize([q, lw.quantize_blocks(X, "fp8")])
    with pytest.raises(TypeError, match=r"dequantize: x\[1\] is a ndarray"):
        lw.dequantize([q, X])
    with pytest.raises(TypeError, match="gain is a Blocks, but must be a scalar"):
        lw.kernel(lambda x, *, gain: x * gain)(X, gain=q)
    with pytest.raises(TypeError, match="tensor_scale varies by element"):
        lw.kernel(lambda x: lw.quantize_blocks(x, "nvfp4", tensor_scale=x))(X)
    either = lw.kernel(lambda x, *, wide: lw.quantize_blocks(x, "mxfp8" if wide else "mxfp4"))
    either(X, wide=True)
    with pytest.raises(TypeError, match="must return the same kinds of Blocks"):
        either(X, wide=False)


def test_swizzled_scales_that_overlap_are_refused_before_any_write():
    memory = np.full(2048, 7, np.uint8)
    x = memory[1024:1536].view(f32).reshape(2, 64)

    def place(codes_at, scales_at):
        codes = memory[codes_at : codes_at + 128].view(e4m3).reshape(2, 64)
        scales = memory[scales_at : scales_at + 512].view(e8m0)
        return lw.Blocks(codes, scales, "mxfp8", scale_layout="swizzled")

    for given, out, message in [
        (x, place(0, 127), "out.scales overlaps out.codes"),
        (x, place(511, 0), "out.scales overlaps out.codes"),
        (x, place(0, 513), "out.scales overlaps x"),
        ([x, x], [place(0, 256), place(128, 257)], r"out\[0\].scales overlaps out\[1\].scales"),
    ]:
        with pytest.raises(ValueError, match="quantize_blocks: " + message):
            lw.quantize_blocks(given, "mxfp8", scale_layout="swizzled", out=out)
        assert (memory == 7).all()
    q = lw.quantize_blocks(x, "mxfp8", scale_layout="swizzled", out=place(384, 512))
    assert_same_bits(q.codes, reference(x, "mxfp8")[0])


@pytest.mark.parametrize("wrong", range(3))
def test_a_kernel_refuses_places_that_make_no_blocks_before_any_write(wrong):
    x = torch.ones(2, 32)
    q = lw.quantize_blocks(x, "nvfp4")
    out = [q.codes, q.scales, q.tensor_scale.reshape(1)]
    out[wrong] = torch.zeros([(2, 32), (2, 2), (1,)][wrong], dtype=torch.float64)
    before = [place.reshape(-1).view(torch.uint8).tolist() for place in out]
    with pytest.raises(TypeError, match=rf"out\[{wrong}\] has dtype float64, but nvfp4 needs"):
        lw.kernel(lambda v: lw.quantize_blocks(v, "nvfp4"))(-3 * x, out=tuple(out))
    assert [place.reshape(-1).view(torch.uint8).tolist() for place in out] == before


def test_a_kernel_keeps_the_tensor_scale_of_an_empty_tensor(device):
    to_nvfp4 = lw.kernel(lambda x, *, given: lw.quantize_blocks(x, "nvfp4", tensor_scale=given))
    xs = [put(np.ones(shape, f32), device) for shape in [(0, 16), (2, 16), (2, 0)]]
    for given, expected in (0.5, [0.5] * 3), ([0.25, 0.5, 2.0], [0.25, 0.5, 2.0]):
        assert [q.tensor_scale.item() for q in to_nvfp4(xs, given=given)] == expected
    assert to_nvfp4(xs[0], given=0.5).tensor_scale.item() == 0.5
    positional = lw.kernel(lambda x, given: lw.quantize_blocks(x, "nvfp4", tensor_scale=given))
    with pytest.raises(TypeError, match="tensor_scale must be a keyword-only parameter"):
        positional(xs[1], scalar(0.5, device))


def test_codes_beside_a_gradient_are_refused_by_name():
    x, weight = torch.ones(2, 32), torch.ones(32, requires_grad=True)
    for coded in lw.quantize_blocks(x, "mxfp8"), lw.quantize(x, 0.5, 0, "int8"):
        with pytest.raises(TypeError, match=r"rms_norm: x is a \w+, which autograd .* dequantize"):
            lw.rms_norm(coded, weight)
