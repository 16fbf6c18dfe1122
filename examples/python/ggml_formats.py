"""Block formats of your own: ggml's Q8_0 and Q4_0, byte for byte as the `gguf` package has them.

Each row of 32 numbers becomes a row of bytes: a float16 scale, and then the codes.
"""

from typing import Any

import gguf
import numpy as np

import lanewise as lw

BLOCK = 32


def inverse(scale: Any) -> Any:
    return lw.where(scale == 0, 0, 1 / scale)


def packed(scale: Any, codes: Any) -> Any:
    bits = lw.bitcast(lw.cast(scale, "float16"), "uint16")
    return lw.concat([lw.cast(bits, "uint8"), lw.cast(bits >> 8, "uint8"), codes])


@lw.kernel
def q8_0(x: lw.Value) -> Any:
    scale = lw.amax(abs(x), axis=-1) / 127
    steps = x * inverse(scale)
    whole = lw.trunc(steps)
    rounded = whole + lw.trunc(2 * (steps - whole))  # ties go away from zero
    return packed(scale, lw.bitcast(lw.cast(rounded, "int8"), "uint8"))


@lw.kernel
def q4_0(x: lw.Value) -> Any:
    """The first element of the largest magnitude gets the code for -8, whatever its sign."""
    is_largest = abs(x) == lw.amax(abs(x), axis=-1)
    first = lw.amin(lw.where(is_largest, lw.index(-1), BLOCK), axis=-1)
    scale = lw.amax(lw.where(lw.index(-1) == first, x, -np.inf), axis=-1) / -8
    codes = lw.clamp(lw.cast(x * inverse(scale) + 8.5, "uint8"), max=15)
    low, high = lw.split(codes, 2)
    return packed(scale, low | high << 4)


def main() -> None:
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((64, 256), np.float32)
    weights[1] = 0
    weights[2] = rng.integers(-254, 255, 256) / 2  # ties, and equal magnitudes
    weights[2, ::BLOCK] = 127

    for kernel, name in (q8_0, "Q8_0"), (q4_0, "Q4_0"):
        ours = kernel(weights.reshape(-1, BLOCK)).reshape(len(weights), -1)
        np.testing.assert_array_equal(ours, gguf.quantize(weights, gguf.GGMLQuantizationType[name]))
        print(f"{name}: {ours.nbytes} bytes, the same as gguf's")


if __name__ == "__main__":
    main()
