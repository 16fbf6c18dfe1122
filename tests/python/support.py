"""Tensors for tests, on any device."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import lanewise as lw

TRAINABLE = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]


@functools.cache
def description(device):
    return re.search(rf"^{device} +(.*)", lw._core.describe_devices(), re.MULTILINE)[1]


def is_on_the_host(device):
    """Whether a device other than "cpu" says in its description that it runs on the CPU."""
    return device != "cpu" and bool(re.search(r"\bCPU\b", description(device)))


def has_float64(device):
    """Whether the device computes in float64. Every one casts, compares and selects it."""
    return "no float64" not in description(device)


def is_thinned(device):
    """Such a driver is slow, so it gets a part of each sweep, unless LANEWISE_TEST_ALL=1."""
    return is_on_the_host(device) and os.environ.get("LANEWISE_TEST_ALL") != "1"


def python(*arguments):
    """The output of another Python process, which must succeed."""
    folders = [str(Path(lw.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def loaded(library):
    """The path of a shared library of this process."""
    return re.search(rf"/\S*/{library}", Path("/proc/self/maps").read_text())[0]


def put(array, device):
    """A copy on the device, in the same memory order."""
    return lw.asarray(np.array(array, order="K"), device=device)


def scalar(value, device, dtype=np.float32):
    return put(np.array(value, dtype), device)


def bits(x):
    """The elements' bits, with every NaN alike."""
    array = np.asarray(x)
    words = array.view(f"u{array.itemsize}")
    return np.where(array != array, np.iinfo(words.dtype).max, words).astype(words.dtype)


def assert_same_bits(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(bits(found), bits(expected))


class Guarded:
    """A strided view of `values` within a buffer of noise, which must stay as it is around it."""

    GUARD = 64

    def __init__(self, values, device, rng, dense=False):
        values = np.asarray(values)
        strides, span = [0] * values.ndim, 1
        for d in rng.permutation(values.ndim):
            step = 1 if dense else int(rng.choice([1, 1, 1, 1, 2, -1]))
            strides[d] = span * step
            padding = 0 if dense else int(rng.choice([0, 0, 1, 4]))
            span *= max(values.shape[d], 1) * abs(step) + padding
        backward = sum((1 - n) * s for n, s in zip(values.shape, strides, strict=True) if s < 0 < n)
        self.offset = self.GUARD + int(rng.choice([0, 0, 1, 3])) + backward
        self.shape, self.strides = values.shape, strides
        size = (span + 2 * self.GUARD + 4) * values.itemsize
        self.before = rng.integers(0, 256, size, dtype=np.uint8).view(values.dtype)
        self._view_of(self.before)[...] = values
        self.buffer = put(self.before, device)
        self.tensor = self.buffer.as_strided(self.shape, strides, self.offset)

    def _view_of(self, buffer):
        strides = [stride * buffer.itemsize for stride in self.strides]
        words = buffer.view(f"u{buffer.itemsize}")[self.offset :]
        return np.lib.stride_tricks.as_strided(words, self.shape, strides).view(buffer.dtype)

    def read(self):
        """The view's values, after checking every byte around them."""
        after = self.buffer.numpy().copy()
        values = self._view_of(after).copy()
        self._view_of(after)[...] = self._view_of(self.before)
        assert after.tobytes() == self.before.tobytes(), "a byte outside the view has changed"
        return values


def tree_sum(arrays):
    """The sum of docs/numerics.md, in the arrays' own type."""

    def one_chunk(values):
        lanes = np.zeros(1024, values.dtype)
        for start in range(0, len(values), 1024):
            row = values[start : start + 1024]
            lanes[: len(row)] += row
        while len(lanes) > 1:
            lanes = lanes[0::2] + lanes[1::2]
        return lanes[0]

    flat = [array.ravel("K") for array in arrays]
    chunks = [one_chunk(x[at : at + 8192]) for x in flat for at in range(0, len(x), 8192)]
    return one_chunk(np.array(chunks, flat[0].dtype))
