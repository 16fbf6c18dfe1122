"""The CPU's steps work within tensors whose rows lie apart, and keep values between passes."""

import numpy as np
import pytest

import lanewise as lw


@lw.kernel
def flat(x, weight):
    return (x + 1) * weight + x


@lw.kernel
def three_passes(x, weight):
    kept = x * weight + 1
    centered = kept - lw.amax(kept, axis=-1)
    return centered * weight + lw.sum(centered, axis=-1) + x


def three_passes_in_numpy(x, weight):
    kept = x * weight + 1
    centered = kept - kept.max(-1, keepdims=True)
    return centered * weight + centered.sum(-1, keepdims=True) + x


@pytest.mark.parametrize("width", [16, 32, 96, 100, 768, 1056, 4096, 16384, 16416])
@pytest.mark.parametrize(
    ("kernel", "formula"),
    [(flat, lambda x, weight: (x + 1) * weight + x), (three_passes, three_passes_in_numpy)],
    ids=["flat", "three_passes"],
)
def test_only_the_rows_are_read_and_written(kernel, formula, width, cpu_settings):
    """Small whole numbers make every order of a sum exact."""
    rng = np.random.default_rng(width)
    for target in lw.simd_targets():
        lw.set_simd_target(target)
        for _ in range(6):
            rows, gap = rng.integers(2, 3 + 12000 // width), rng.choice([1, 32])
            view = np.s_[:, :: rng.choice([1, -1]), gap:]
            source, other = rng.integers(-4, 5, (2, 3, rows, gap + width)).astype(np.float32)
            weight = rng.integers(-2, 3, width).astype(np.float32)
            destination = source if rng.random() < 0.5 else other
            expected = destination.copy()
            expected[view] = formula(source[view], weight)
            kernel(source[view], weight, out=destination[view])
            np.testing.assert_array_equal(destination, expected)
