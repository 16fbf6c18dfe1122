"""Casts as a caller sees them. `lanewise verify` covers every pair of types and every mode."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from support import Guarded, assert_same_bits, put, scalar

NAN, INF = math.nan, math.inf
BFLOAT16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def from_bits(words, dtype):
    return np.array(words, f"u{np.dtype(dtype).itemsize}").view(dtype)


def noise(seed, tensor, count):
    """The hash of docs/casts.md."""

    def mix(state, word):
        x = (state + np.uint32(0x9E3779B9)) ^ np.asarray(word, np.uint32)
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return x ^ (x >> 16)

    state = np.zeros(count, np.uint32)
    for word in (seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF, tensor, 0, np.arange(count)):
        state = mix(state, word)
    return state


def stochastic_bfloat16(x, seed, tensor=0):
    carried = x.view(np.uint32) + (noise(seed, tensor, x.size) >> 16)
    return (carried >> 16).astype(np.uint16).view(BFLOAT16)


@pytest.mark.parametrize(
    ("x", "expected", "options"),
    [
        (np.float64([63343.99805]), np.float16([63328]), {}),
        (np.float64([1 + 2**-8 + 2**-30]), from_bits([0x3F81], BFLOAT16), {}),
        (np.float32([NAN, INF, -1.9]), np.int32([0, 2**31 - 1, -1]), {}),
        (np.float32([NAN, INF, -INF]), np.int64([0, 2**63 - 1, -(2**63)]), {}),
        (np.float32([-3]), np.uint32([0]), {}),
        (np.float32([464, 465, 3e10]), np.array([448, NAN, NAN], E4M3), {}),
        (np.float32([464, 465, 3e10]), np.array([448] * 3, E4M3), {"saturate": True}),
        (from_bits([107 << 23, 0x7F800001], np.float32), from_bits([0x10, 0x7E00], np.float16), {}),
        (np.float32([2.5, 3.5, -2.5]), np.int8([2, 4, -2]), {"rounding": "nearest_even"}),
        (np.float32([1e9, -1e9]), np.float16([INF, -65504]), {"rounding": "up"}),
        (np.int32([300, -300]), np.int8([44, -44]), {}),
        (np.int32([300, -300]), np.int8([127, -128]), {"saturate": True}),
        (np.float32([-0.0, 1e-45, NAN]), np.bool_([False, True, True]), {}),
    ],
)
def test_known_answers(device, x, expected, options):
    assert_same_bits(lw.cast(put(x, device), expected.dtype, **options).numpy(), expected)


def test_lists_of_mixed_types_and_any_layout(device):
    rng = np.random.default_rng(0)
    shapes = [(3, 50), (0,), (), (7, 5, 9), (5000,)]
    values = [
        (rng.standard_normal(shape) * 1000).astype(dtype)
        for shape, dtype in zip(shapes, ["f4", "f4", "f4", "i4", "f4"], strict=True)
    ]
    sources = [Guarded(x, device, rng) for x in values]
    targets = [Guarded(np.zeros(shape, np.float16), device, rng) for shape in shapes]
    out = [target.tensor for target in targets]
    assert lw.cast([source.tensor for source in sources], "float16", out=out) is out
    for target, x in zip(targets, values, strict=True):
        assert_same_bits(target.read(), x.astype(np.float16))


def test_results_are_of_the_callers_library(torch_device):
    torch = pytest.importorskip("torch")
    x = torch.randn(4, 6, device=torch_device)
    assert torch.equal(lw.cast(x, torch.bfloat16), x.bfloat16())
    assert isinstance(lw.cast(np.ones(3, np.float32), np.int8), np.ndarray)


@pytest.mark.parametrize("seed", [0, 7, -1, 2**63 + 5])
def test_stochastic_rounding_follows_the_documented_hash(device, seed):
    rng = np.random.default_rng(1)
    values = [rng.standard_normal(count, np.float32) for count in (20_000, 33)]
    results = lw.cast([put(x, device) for x in values], "bfloat16", "stochastic", seed=seed)
    for index, (result, x) in enumerate(zip(results, values, strict=True)):
        assert_same_bits(result.numpy(), stochastic_bfloat16(x, seed, index))


def test_a_seed_may_live_on_the_device(device):
    x = np.random.default_rng(2).standard_normal(999, np.float32)
    result = lw.cast(put(x, device), "bfloat16", "stochastic", seed=scalar(9, device, np.int64))
    assert_same_bits(result.numpy(), stochastic_bfloat16(x, 9))


@pytest.mark.usefixtures("cpu_settings")
def test_noise_does_not_depend_on_threads_or_simd():
    x = np.random.default_rng(3).standard_normal(300_001, np.float32)
    expected = stochastic_bfloat16(x, 5)
    for target in lw.simd_targets():
        lw.set_simd_target(target)
        for threads in (1, 2, 7):
            lw.set_num_threads(threads)
            assert_same_bits(lw.cast(x, "bfloat16", "stochastic", seed=5), expected)


@pytest.mark.usefixtures("cpu_settings")
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_wide_integers_beside_a_tie_round_once_on_each_simd_target(dtype):
    def nearest_of_8_bits(n):
        spacing = 2 ** max(abs(n).bit_length() - 8, 0)
        return float(round(Fraction(n, spacing)) * spacing)

    limits = np.iinfo(dtype)
    ties = [
        sign * odd << shift for sign in (1, -1) for odd in (257, 259, 511) for shift in range(56)
    ]
    near = [tie + d for tie in ties for k in range(0, 50, 3) for d in (0, 2**k, -(2**k))]
    values = [n for n in (0, limits.min, limits.max, *near) if limits.min <= n <= limits.max]
    for target in lw.simd_targets():
        lw.set_simd_target(target)
        result = lw.cast(np.array(values, dtype), "bfloat16")
        assert result.astype(np.float64).tolist() == list(map(nearest_of_8_bits, values))


@pytest.mark.parametrize(
    ("dtype", "near", "far"),
    [("bfloat16", 1, 1 + 2**-7), ("float8_e4m3fn", -(2**-9), -(2**-8)), ("int8", -3, -4)],
)
def test_stochastic_rounding_is_unbiased(device, dtype, near, far):
    count = 1 << 18
    chances = np.array([0, 1 / 1024, 0.25, 0.5, 0.875])
    x = np.repeat(np.float32(near + chances * (far - near))[:, None], count, axis=1)
    results = lw.cast(put(x, device), dtype, "stochastic", seed=11).numpy().astype(np.float64)
    assert set(np.unique(results)) == {near, far}
    went_far = results == far
    # Each count is binomial, and so is that of disjoint pairs if neighbours are independent.
    for hits, p in [(went_far, chances), (went_far[:, ::2] & went_far[:, 1::2], chances**2)]:
        trials = hits.shape[1]
        assert np.all(np.abs(hits.sum(axis=1) - trials * p) <= 5 * np.sqrt(trials * p * (1 - p)))


@pytest.mark.parametrize(
    ("source", "target"),
    [("u2", "f2"), ("f2", BFLOAT16), ("i1", E4M3), ("f4", "i4"), ("u8", "f8")],
)
def test_bitcast_keeps_every_bit(device, source, target):
    x = np.random.default_rng(4).integers(0, 256, 1 << 16, np.uint8).view(source)
    result = lw.bitcast(put(x, device), np.dtype(target)).numpy()
    assert result.dtype == np.dtype(target)
    assert result.tobytes() == x.tobytes()


def test_a_bool_is_the_byte_0_or_1(device):
    flags = lw.bitcast(put(np.uint8([0, 1, 2]), device), "bool")
    assert flags.numpy().view(np.uint8).tolist() == [0, 1, 1]


def test_words(device):
    words = np.random.default_rng(5).integers(0, 2**32, (1000, 2), np.uint32)
    x = words.view(np.float64)[:, 0]
    high, low = lw.split_words(put(x, device))
    assert_same_bits(high.numpy(), words[:, 1])
    assert_same_bits(low.numpy(), words[:, 0])
    assert lw.join_words(lw.bitcast(high, "int32"), low).numpy().tobytes() == x.tobytes()
    assert lw.join_words(put(np.int32([0x3FF80000, -(2**30)]), device), 0).numpy().tolist() == [
        1.5,
        -2,
    ]
    assert lw.split_words(put(x, device), out=(low, high)) == (low, high)
    assert_same_bits(low.numpy(), words[:, 1])


def test_inside_a_kernel(device):
    @lw.kernel
    def all_of_them(x, *, seed):
        high, low = lw.split_words(lw.cast(x, "float64"))
        flipped = lw.join_words(high ^ 2**31, low)
        noisy = lw.cast(x, "bfloat16", "stochastic", seed=seed)
        return flipped, noisy, lw.bitcast(lw.cast(x * 2, "float16"), "int16")

    x = np.random.default_rng(6).standard_normal(777, np.float32)
    flipped, noisy, halves = all_of_them(put(x, device), seed=3)
    assert_same_bits(flipped.numpy(), -x.astype(np.float64))
    assert_same_bits(noisy.numpy(), stochastic_bfloat16(x, 3))
    assert_same_bits(halves.numpy(), (x * 2).astype(np.float16).view(np.int16))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, out: lw.cast(x, "float12", out=out), TypeError, "cast: dtype .* float8_e5m2"),
        (lambda x, out: lw.cast(x, "int32", "ceil", out=out), ValueError, "cast: rounding .* up,"),
        (lambda x, out: lw.cast(x, "float16", out=out), TypeError, "out has dtype int32"),
        (lambda x, out: lw.cast([x, x], "int32", out=[out]), ValueError, "out has 1 tensors"),
        (lambda x, out: lw.cast([x, "x"], "int32"), TypeError, r"cast: x\[1\] is a str"),
        (lambda x, out: lw.cast([x, None], "int32"), TypeError, "cast: "),
        (lambda x, out: lw.cast(x, "int32", "stochastic", seed=0.5, out=out), TypeError, "seed"),
        (lambda x, out: lw.bitcast(x, "int16", out=out), TypeError, "bitcast: x .* 2 bytes"),
        (lambda x, out: lw.join_words(out, x), TypeError, "join_words: low has dtype float32"),
        (lambda x, out: lw.join_words(out, 2**32), ValueError, "low is 4294967296, but must fit"),
        (lambda x, out: lw.split_words(x), TypeError, "split_words: x has dtype float32"),
        (lambda x, out: lw.split_words(x, out=out), TypeError, "out must be a tuple"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(device, call, error, message):
    out = put(np.int32([7, 7]), device)
    with pytest.raises(error, match=message):
        call(put(np.float32([1, 2]), device), out)
    assert out.numpy().tolist() == [7, 7]
