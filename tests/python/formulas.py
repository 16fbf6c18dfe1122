"""The activations and quantization of docs/operations.md, in NumPy."""

import math

import ml_dtypes
import numpy as np

FLOAT8 = [
    getattr(ml_dtypes, f"float8_{name}") for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
]
FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64, *FLOAT8]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def clamp(x, low=-np.inf, high=np.inf):
    raised = np.where(x < low, low, x)
    return np.where(raised > high, high, raised)


def _gated(x, gate):
    return np.where(gate == 0, -0.0, x * gate)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _hardsigmoid(x):
    return clamp(x + 3, 0, 6) / 6


def _gelu(x, approximate):
    if approximate == "tanh":
        return _gated(x, _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
    return _gated(x, np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2)


#: (name, arguments, formula). These only choose, or multiply by a power of two.
EXACT = [
    ("clamp", (-0.75, 1.5), clamp),
    ("hardtanh", (-2, 0.5), clamp),
    ("threshold", (0.25, -3.0), lambda x, threshold, value: np.where(x <= threshold, value, x)),
    ("relu", (), lambda x: clamp(x, 0)),
    ("relu6", (), lambda x: clamp(x, 0, 6)),
    ("leaky_relu", (0.125,), lambda x, slope: np.where(x > 0, x, x * slope)),
    ("hardshrink", (-1.5,), lambda x, lambd: np.where(abs(x) <= abs(lambd), 0, x)),
    ("abs", (), np.abs),
]
ROUNDED = [
    ("hardswish", (), lambda x: _gated(x, _hardsigmoid(x))),
    ("hardsigmoid", (), _hardsigmoid),
    ("gelu", ("none",), _gelu),
    ("gelu", ("tanh",), _gelu),
    ("silu", (), lambda x: _gated(x, _sigmoid(x))),
    ("softplus", (2, 50), lambda x, beta, _: np.logaddexp(0, beta * x) / beta),
    ("elu", (1.5,), lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x))),
    ("mish", (), lambda x: _gated(x, np.tanh(np.logaddexp(0, x)))),
    ("logsigmoid", (), lambda x: -np.logaddexp(0, -x)),
    ("sigmoid", (), _sigmoid),
    ("tanh", (), np.tanh),
]


def label(row):
    return row[0] + ("_tanh" if row[1] == ("tanh",) else "")


def evaluate(row, x):
    """In float64."""
    _, arguments, formula = row
    with np.errstate(all="ignore"):
        return formula(np.asarray(x).astype(np.float64), *arguments)


def quantize(x, scale, zero_point, dtype):
    with np.errstate(all="ignore"):
        steps = np.rint(np.asarray(x).astype(np.float32) / np.asarray(scale).astype(np.float32))
    codes = np.where(np.isnan(steps), 0, steps).astype(np.float64) + zero_point
    return np.clip(codes, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def dequantize(codes, scale, zero_point):
    steps = (codes.astype(np.int64) - zero_point).astype(np.float32)
    return steps * np.asarray(scale).astype(np.float32)
