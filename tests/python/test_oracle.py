"""The verifier's oracle, against libraries that share nothing with it."""

import ml_dtypes
import numpy as np
import pytest

from lanewise import _core
from support import assert_same_bits

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
NARROW = ["float16", "bfloat16", *FLOAT8]


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def oracle(x, target, rounding="nearest_even", saturate=False):
    results = _core.oracle_cast(x.tobytes(), x.dtype, target, rounding, saturate)
    return np.frombuffer(results, dtype_of(target))


def every_value(name):
    size = dtype_of(name).itemsize
    return np.arange(1 << 8 * size, dtype=f"u{size}").view(dtype_of(name))


def hard_inputs(name, source):
    """A format's values and the ties between them, with their neighbours, and random bits."""
    with np.errstate(all="ignore"):
        values = every_value(name).astype(np.float64)
        values = np.unique(np.abs(values[np.isfinite(values)]))
        values = np.append(values, [2 * values[-1] - values[-2], np.inf, np.nan])
        points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(source)
        near = [np.nextafter(points, source(toward)) for toward in (0, np.inf)]
        random = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32).view(np.float32)
        x = np.concatenate([points, *near, random.astype(source)])
    return np.concatenate([x, -x])


@pytest.mark.parametrize("name", NARROW)
def test_nearest_even_and_widening_agree_with_ml_dtypes(name):
    x = hard_inputs(name, np.float32)
    codes = every_value(name)
    with np.errstate(all="ignore"):
        assert_same_bits(oracle(x, name), x.astype(dtype_of(name)))
        assert_same_bits(oracle(codes, "float32"), codes.astype(np.float32))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("rounding", ["nearest_even", "toward_zero", "up", "down"])
@pytest.mark.parametrize("name", NARROW)
def test_every_mode_agrees_with_gfloat(name, rounding, saturate):
    gfloat = pytest.importorskip("gfloat")
    formats = pytest.importorskip("gfloat.formats")

    def fnuz(precision, bias):
        return gfloat.FormatInfo(
            name,
            k=8,
            precision=precision,
            bias=bias,
            is_signed=True,
            domain=gfloat.Domain.Finite,
            has_nz=False,
            num_high_nans=0,
            has_subnormals=True,
            is_twos_complement=False,
        )

    info = {
        "float16": formats.format_info_binary16,
        "bfloat16": formats.format_info_bfloat16,
        "float8_e4m3fn": formats.format_info_ocp_e4m3,
        "float8_e5m2": formats.format_info_ocp_e5m2,
        "float8_e4m3fnuz": fnuz(4, 8),
        "float8_e5m2fnuz": fnuz(3, 16),
    }[name]
    mode = {
        "nearest_even": gfloat.RoundMode.TiesToEven,
        "toward_zero": gfloat.RoundMode.TowardZero,
        "up": gfloat.RoundMode.TowardPositive,
        "down": gfloat.RoundMode.TowardNegative,
    }[rounding]
    x = hard_inputs(name, np.float64)
    with np.errstate(all="ignore"):
        expected = gfloat.round_ndarray(info, x, mode, saturate)
        assert_same_bits(oracle(x, name, rounding, saturate).astype(np.float64), expected)
