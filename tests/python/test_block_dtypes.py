"""float8_e8m0fnu and float4_e2m1fn: their values, their packing, and other libraries' forms."""

import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw
import lanewise.torch
from support import assert_same_bits, put

E8M0, FP4 = "float8_e8m0fnu", "float4_e2m1fn"
MODES = ["nearest_even", "toward_zero", "up", "down"]
GUARD = 0xA5


@lw.kernel
def negated(x):
    return -x


def codes_of(x):
    return np.asarray(x).view(np.uint8)


def to_fp4(x):
    return np.asarray(x, np.float32).astype(ml_dtypes.float4_e2m1fn)


def packed(values):
    codes = codes_of(to_fp4(values))
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return codes[..., ::2] + 16 * codes[..., 1::2]


def normal(*shape):
    return 3 * np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def as_torch_fp4(pairs):
    return torch.from_numpy(np.array(pairs, np.uint8)).view(torch.float4_e2m1fn_x2)


def fp4_memory(pairs, device):
    """A flat tensor with these bytes."""
    return lw.asarray(as_torch_fp4(np.ravel(pairs)), device=device)


def bytes_of(tensor):
    return torch.from_dlpack(lw.asarray(tensor, device="cpu")).view(torch.uint8).numpy()


def with_neighbours(points, dtype):
    points = np.asarray(points, dtype)
    return np.concatenate([points, *(np.nextafter(points, dtype(to)) for to in (0, np.inf))])


def gfloat_rounded(name, x, mode):
    gfloat = pytest.importorskip("gfloat")
    info = getattr(pytest.importorskip("gfloat.formats"), f"format_info_ocp_{name}")
    modes = ["TiesToEven", "TowardZero", "TowardPositive", "TowardNegative", "TiesToAway"]
    mode = gfloat.RoundMode[modes[[*MODES, "away"].index(mode)]]
    return np.array([gfloat.round_float(info, float(each), mode, True) for each in x])


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("mode", MODES)
def test_fp4_agrees_with_gfloat(device, mode, source):
    x = with_neighbours([*np.arange(0, 8.25, 0.25), 1e-40, 1e30], source)
    x = np.concatenate([x, -x])
    found = lw.cast(put(x, device), FP4, mode)
    assert_same_bits(found.numpy().astype(np.float64), gfloat_rounded("e2m1", x, mode))


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("mode", MODES)
def test_e8m0_agrees_with_gfloat(device, mode, source):
    powers = 2.0 ** np.arange(-127, 128)
    x = with_neighbours([*powers, *1.5 * powers], source)
    x = x[x >= powers[0]]
    found = lw.cast(put(x, device), E8M0, mode, saturate=True)
    expected = gfloat_rounded("e8m0", x, "away" if mode == "nearest_even" else mode)
    assert_same_bits(found.numpy().astype(np.float64), expected)


def test_nearest_and_widening_agree_with_ml_dtypes_and_pytorch(device):
    every = np.arange(0x7F81, dtype=np.uint16).view(ml_dtypes.bfloat16)
    both = np.concatenate([every, -every])
    assert_same_bits(lw.cast(put(both, device), FP4), to_fp4(both))
    # PyTorch 2.11 rounds up everything between the two smallest codes. gfloat's test has those.
    every = every[(every <= 2.0**-127) | (every >= 1.5 * 2.0**-127)]
    theirs = torch.from_numpy(every.astype(np.float32)).to(torch.float8_e8m0fnu)
    assert_same_bits(codes_of(lw.cast(put(every, device), E8M0)), theirs.view(torch.uint8))
    for name, count in [(FP4, 16), (E8M0, 256)]:
        codes = np.arange(count, dtype=np.uint8).view(getattr(ml_dtypes, name))
        assert_same_bits(lw.cast(put(codes, device), "float32"), codes.astype(np.float32))
        assert_same_bits(lw.cast(put(codes, device), "bool"), codes.astype(np.float32) != 0)


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("mode", [*MODES, "stochastic"])
def test_values_that_the_formats_lack(device, mode, source):
    tiny = np.finfo(source).smallest_subnormal
    x = put(np.array([0, -0.0, tiny, -tiny, -1, np.nan, -np.nan, np.inf, -np.inf], source), device)
    assert codes_of(lw.cast(x, E8M0, mode)).tolist() == [0, 0, 0, *[255] * 6]
    assert codes_of(lw.cast(x, E8M0, mode, True)).tolist() == [0, 0, 0, *[255] * 4, 254, 255]
    small = [int(mode == "up"), 8 + (mode == "down")]
    assert codes_of(lw.cast(x, FP4, mode)).tolist() == [0, 8, *small, 10, 0, 0, 7, 15]


@pytest.mark.parametrize(("dtype", "value"), [(FP4, -4.5), (FP4, 0.1), (E8M0, 5.0)])
def test_stochastic_rounding_is_unbiased(device, dtype, value):
    x = put(np.full((101, 999), value, np.float32), device)
    found = lw.cast(x, dtype, "stochastic", seed=1).numpy().astype(np.float64)
    assert len(np.unique(found)) == 2
    assert abs(found.mean() - value) < 4 * found.std() / np.sqrt(found.size)


SHAPES = [
    (1,),
    (2,),
    (7,),
    (5, 1),
    (5, 2),
    (9, 3),
    (3, 4),
    (6, 13),
    (2, 3, 64),
    (3, 4099),
    (70001,),
]


@pytest.mark.parametrize("start", [0, 1, 16])
@pytest.mark.parametrize("source", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rows_are_packed_within_their_own_bytes(device, shape, source, start):
    x = normal(*shape).astype(source)
    rows, width = x.size // shape[-1], (shape[-1] + 1) // 2
    for pitch in (width, width + 3):
        expected = np.full(start + rows * pitch + 8, GUARD, np.uint8)
        memory = fp4_memory(expected, device)
        strides = [2 * pitch * int(np.prod(shape[d + 1 : -1])) for d in range(len(shape) - 1)]
        out = memory.as_strided(shape, [*strides, 1], 2 * start)
        lw.cast(put(x, device), FP4, out=out)
        expected[start:-8].reshape(rows, pitch)[:, :width] = packed(x).reshape(rows, width)
        assert_same_bits(bytes_of(memory), expected)
        assert_same_bits(lw.cast(out, source), to_fp4(x).astype(source))


def test_lists_of_any_shapes_and_layouts(device):
    arrays = [normal(*shape) for shape in SHAPES]
    arrays += [normal(33, 70).T, normal(4, 0), np.float32(1.4)]
    codes = lw.cast([put(x, device) for x in arrays], FP4)
    for x, found, back in zip(arrays, codes, lw.cast(codes, "float32"), strict=True):
        assert_same_bits(found, to_fp4(x))
        assert_same_bits(back, to_fp4(x).astype(np.float32))
    assert_same_bits(bytes_of(codes[-3]), packed(arrays[-3]))


@pytest.mark.parametrize("shape", [(3, 64), (5, 45), (5, 1), (2, 2051)], ids=str)
@pytest.mark.parametrize("block", [2, 32, 2048, (2, 4)], ids=str)
def test_codes_are_stored_beside_their_scales(device, shape, block):
    @lw.kernel
    def quantize(x):
        scale = lw.cast(lw.amax(abs(x), block=block) / 4, E8M0, "down")
        return lw.cast(x / scale, FP4), scale

    @lw.kernel
    def dequantize(codes, scale):
        return codes * lw.per_block(scale, block=block)

    x = normal(*shape)
    height, width = block if isinstance(block, tuple) else (1, block)
    largest = np.maximum.reduceat(abs(x), np.arange(0, shape[0], height), 0)
    largest = np.maximum.reduceat(largest, np.arange(0, shape[1], width), 1)
    exponents = np.frexp(largest)[1] - 3
    spread = np.exp2(exponents, dtype=np.float32).repeat(height, 0).repeat(width, 1)
    spread = spread[: shape[0], : shape[1]]
    codes, scales = quantize(put(x, device))
    assert_same_bits(codes_of(scales), (exponents + 127).astype(np.uint8))
    assert_same_bits(bytes_of(codes), packed(x / spread))
    assert_same_bits(dequantize(codes, scales), to_fp4(x / spread).astype(np.float32) * spread)


def test_fp4_broadcasts_reduces_and_is_assigned(device):
    @lw.kernel
    def mixed(x, row, column, *, gain):
        y = lw.cast(x, "float32") * row + column * lw.cast(gain, "float32")
        lw.assign(x, -x)
        return y, lw.sum(y), lw.sum(y, axis=-1), lw.sum(y, axis=0), lw.copysign(y, row)

    values = [to_fp4(normal(*shape)) for shape in [(5, 37), (37,), (5, 1)]]
    x, row, column = (lw.cast(put(each.astype(np.float32), device), FP4) for each in values)
    gain = fp4_memory([0xF3], device).as_strided((), ())
    a, b, c = (each.astype(np.float32) for each in values)
    y = a * b + c * 1.5
    sums = [y.sum(), y.sum(-1, keepdims=True), y.sum(0, keepdims=True)]
    found = mixed(x, row, column, gain=gain)
    for ours, expected in zip(found, [y, *sums, np.copysign(y, b)], strict=True):
        assert_same_bits(ours, expected)
    assert_same_bits(bytes_of(x), packed(-a))
    assert_same_bits(bytes_of(lw.amin(x, axis=-1)), packed((-a).min(-1, keepdims=True)))
    assert lw.norm(x).item() == pytest.approx(np.linalg.norm(a))


def test_parts_that_start_at_a_byte(device):
    @lw.kernel
    def swapped(x):
        first, second, rest = lw.split(x, [4, 6, -1])
        return lw.concat([second, first, rest])

    x = normal(3, 13)
    expected = np.concatenate([x[:, 4:10], x[:, :4], x[:, 10:]], -1)
    assert_same_bits(bytes_of(swapped(put(to_fp4(x), device))), packed(expected))


def test_pytorchs_types_are_shared(torch_device):
    x = torch.from_numpy(normal(6, 9)).to(torch_device)
    codes = lw.cast(x, torch.float4_e2m1fn_x2)
    assert (codes.dtype, codes.shape) == (torch.float4_e2m1fn_x2, (6, 5))
    assert_same_bits(codes.view(torch.uint8).cpu(), packed(x.cpu()))
    values = np.pad(to_fp4(x.cpu()).astype(np.float32), [(0, 0), (0, 1)])
    for _ in range(2):  # a tensor of a known kind is read by another way
        assert_same_bits(lw.cast(codes, "float32").cpu(), values)
    assert_same_bits(lw.cast(codes[1::2, 1:4], "float32").cpu(), values[1::2, 2:8])
    assert_same_bits(lw.cast([codes[:1], codes], "float32")[0].cpu(), values[:1])
    assert_same_bits(negated(codes).view(torch.uint8).cpu(), packed(-values))

    scales = lw.cast(x.abs(), E8M0)
    assert torch.equal(scales.view(torch.uint8), x.abs().to(scales.dtype).view(torch.uint8))
    for theirs, shape in [(codes, (6, 10)), (scales, (6, 9))]:
        ours = lw.asarray(theirs)
        assert ours.shape == shape
        assert ours.dtype == theirs.dtype
        back = torch.from_dlpack(ours)
        assert (back.dtype, back.shape) == (theirs.dtype, theirs.shape)
        assert back.data_ptr() == theirs.data_ptr()


def test_ml_dtypes_arrays():
    x = normal(7, 5)
    codes = lw.cast(x, ml_dtypes.float4_e2m1fn)
    assert isinstance(codes, np.ndarray)
    assert_same_bits(codes, to_fp4(x))
    assert_same_bits(lw.cast(codes.T, np.float32), codes.T.astype(np.float32))
    scales = lw.cast(abs(x), E8M0)
    assert_same_bits(scales, abs(x).astype(ml_dtypes.float8_e8m0fnu))
    assert np.shares_memory(lw.asarray(scales).numpy(), scales)
    cause = "is a NumPy array of float4_e2m1fn, which is not packed"
    with pytest.raises(ValueError, match=f"cast: out {cause}"):
        lw.cast(x, FP4, out=codes)
    with pytest.raises(ValueError, match=rf"cast: out\[0\] {cause}"):
        lw.cast([x], FP4, out=[codes])
    with pytest.raises(ValueError, match=f"copy_to: out {cause}"):
        lw.asarray(codes).copy_to(codes)


def test_a_compiled_graph_has_the_same_codes():
    def round_trip(x):
        codes = lw.cast(x.t(), FP4)
        return codes, lw.cast(codes, "float32")

    x = normal(6, 4)
    codes, back = torch.compile(round_trip, backend="aot_eager", fullgraph=True)(torch.tensor(x))
    assert_same_bits(codes.view(torch.uint8), packed(x.T))
    assert_same_bits(back, to_fp4(x.T).astype(np.float32))


@pytest.mark.parametrize("dtype", [FP4, E8M0])
def test_a_gradient_passes_a_rounding_but_is_never_stored_so(dtype):
    x = torch.tensor([0.7, 2.2], requires_grad=True)
    lw.kernel(lambda x: -lw.cast(lw.cast(x, dtype), "float32"))(x).sum().backward()
    assert x.grad.tolist() == [-1, -1]
    with pytest.raises(TypeError, match=f"x has dtype {dtype}, which cannot hold a gradient"):
        lw.cast(lw.cast(x, dtype), "float32").sum().backward()


def test_views_that_split_a_byte_are_refused():
    memory = fp4_memory([GUARD] * 8, "cpu")
    with pytest.raises(ValueError, match=r"offset is 3, so .* starts inside a byte"):
        memory.as_strided((4,), (1,), 3)
    for strides in [(3, 1), (1, 2), (6, 2)]:
        with pytest.raises(ValueError, match="needs stride 1, and no row may start inside a byte"):
            memory.as_strided((2, 3), strides)
    with pytest.raises(ValueError, match=r"cast: x\[1\] has strides \(1, 3\), but float4"):
        lw.cast([torch.zeros(2), as_torch_fp4(np.zeros((2, 3))).t()], "float32")
    with pytest.raises(TypeError, match="a bitcast to uint8 needs a type of 8 bits"):
        lw.bitcast(memory, "uint8")


@pytest.mark.parametrize(
    ("body", "shape", "message"),
    [
        (lambda x: lw.concat(lw.split(x, [3, -1])[::-1]), (4, 8), "inside a byte"),
        (lambda x: lw.concat(lw.split(x, 2), interleaved=True), (4, 8), "inside a byte"),
        (lambda x: x / lw.amax(x, block=(2, 1)), (4, 8), "at least two elements wide"),
        (lambda x: lw.amax(x, block=2), (4, 4), "a value for each block"),
        (lambda x: lw.sum(x), (), "a scalar"),
        (lambda x: lw.sum(x, axis=0), (1, 8), "a column's value"),
    ],
)
def test_writes_that_would_share_a_byte_are_refused(device, body, shape, message):
    memory = fp4_memory([GUARD] * 16, device)
    out = memory.as_strided(shape, (8, 1)[: len(shape)])
    with pytest.raises((TypeError, ValueError), match=f"out is float4_e2m1fn.*{message}"):
        lw.kernel(body)(put(normal(4, 8), device), out=out)
    assert (bytes_of(memory) == GUARD).all()


def test_overlap_is_judged_by_bytes():
    memory = fp4_memory([0x21] * 8, "cpu")
    left, right = (memory.as_strided((2, 3), (8, 1), start) for start in (0, 4))
    negated(left, out=right)
    assert bytes_of(memory).tolist() == [0x21, 0x21, 0xA9, 0x09] * 2
    with pytest.raises(ValueError, match="out overlaps x"):
        negated(left, out=memory.as_strided((2, 3), (8, 1), 2))
    pairs = as_torch_fp4(np.zeros(8))
    with pytest.raises(ValueError, match="out overlaps x"):
        lw.cast(pairs[:4], "int8", out=pairs.view(torch.int8))


@pytest.mark.parametrize("dtype", [FP4, E8M0])
def test_an_optimizer_refuses_such_a_parameter(dtype):
    param = lw.cast(torch.ones(4, 4), dtype)
    param.grad = lw.cast(torch.ones(4, 4), dtype)
    with pytest.raises(TypeError, match=rf"adam: params\[0\] has dtype {dtype}"):
        lanewise.torch.Adam([param]).step()
