"""8-bit state in NumPy, as docs/state-bits.md gives it. It searches tables of the codes' values."""

import ml_dtypes
import numpy as np

BLOCK = 32
_BYTES = np.arange(256, dtype=np.uint8)
SIGNED = _BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
ROOTS = np.array([(c if c < 16 else (16 + c % 16) << (c // 16 - 1)) / 1024 for c in range(256)])
SQUARES = {"exp_avg_sq", "max_exp_avg_sq", "square_avg", "acc_delta"}


def mix(h, w):
    x = ((h + 0x9E3779B9) ^ w) % 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def noise(shape, seed, parameter, step, result):
    key = 0
    for word in seed % 2**32, seed >> 32, parameter, step:
        key = mix(key, word)
    index = np.arange(np.prod(shape), dtype=np.uint64).reshape(shape)
    return mix(key, index) * pow(0x9E3779B1, result, 2**32) % 2**32


def _blocks(x):
    rows = x.reshape(len(x), np.prod(x.shape[1:]))
    count = -(-rows.shape[1] // BLOCK)
    return np.pad(rows, [(0, 0), (0, count * BLOCK - rows.shape[1])]).reshape(len(x), count, BLOCK)


def _unblocked(blocks, shape):
    return blocks.reshape(len(blocks), blocks.shape[1] * BLOCK)[:, : np.prod(shape[1:])].reshape(
        shape
    )


@np.errstate(invalid="ignore")
def encode(values, is_square, bits=None):
    """The codes and the scales of float32 values. Without `bits` of noise, to nearest."""
    table, digits = (ROOTS, 19) if is_square else (SIGNED[:127], 20)
    bits = _blocks(np.full(values.shape, 2**31) if bits is None else bits)
    x = _blocks(np.sqrt(values) if is_square else values).astype(np.float64)
    is_finite = np.isfinite(x).all(-1, keepdims=True)
    size = np.where(is_finite, abs(x), 0)
    scales = 1 + np.searchsorted(
        table[-1] * 2.0 ** np.arange(-126, 128), size.max(-1, keepdims=True)
    )
    size = size / 2.0 ** (scales - 127)

    below = np.searchsorted(table[:-1], size, "right") - 1
    share = np.rint((size - table[below]) / np.diff(table)[below] * 2**digits)
    codes = below + (share + (bits >> 32 - digits) >= 2**digits)
    codes = np.maximum(codes, size > 0) if is_square else codes + 128 * np.signbit(x)
    codes, scales = np.where(is_finite, codes, 0), np.where(is_finite, scales, 255)
    return _unblocked(codes, values.shape).astype(np.uint8), scales[..., 0].astype(np.uint8)


@np.errstate(over="ignore")
def decode(codes, scales, is_square):
    scale = np.where(scales == 255, np.nan, 2.0 ** (scales.astype(int) - 127))
    values = (ROOTS if is_square else SIGNED)[_blocks(codes)] * scale[..., None]
    return _unblocked(values**2 if is_square else values, codes.shape).astype(np.float32)
