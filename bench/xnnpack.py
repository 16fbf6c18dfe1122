"""XNNPACK's unary operators on one thread, through the copy inside PyTorch's CPU library."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_float, c_int32, c_size_t, c_void_p
from pathlib import Path

import torch

# The enumerators of xnnpack.h.
OPERATORS = {
    "convert": 0,
    "clamp": 1,
    "abs": 2,
    "gelu": 8,
    "hardswish": 9,
    "leaky_relu": 10,
    "sigmoid": 13,
    "tanh": 17,
}
DATATYPES = {torch.float32: 1, torch.float16: 2, torch.int8: 3, torch.bfloat16: 14}


class Quantization(ctypes.Structure):
    _fields_ = (("zero_point", c_int32), ("scale", c_float))


@functools.cache
def library() -> ctypes.CDLL:
    found = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    found.xnn_initialize(None)
    return found


def unary(
    name: str, x: torch.Tensor, out: torch.Tensor, *parameters: float, scale: float = 1.0
) -> Callable[[], object] | None:
    """A call that is ready to run; None if XNNPACK lacks it, or PyTorch does not export it."""
    known = name in OPERATORS and x.dtype in DATATYPES and out.dtype in DATATYPES
    if not known or x.device.type != "cpu":
        return None
    try:
        xnn = library()
    except (AttributeError, OSError):
        return None
    operator = c_void_p()
    codes = byref(Quantization(0, scale))
    types = DATATYPES[x.dtype], DATATYPES[out.dtype]
    values = (c_float * 2)(*parameters)
    count = c_size_t(x.numel())
    failed = (
        xnn.xnn_create_unary_elementwise_nc(
            OPERATORS[name], *types, values, codes, codes, 0, byref(operator)
        )
        or xnn.xnn_reshape_unary_elementwise_nc(operator, c_size_t(1), count, count, count, None)
        or xnn.xnn_setup_unary_elementwise_nc(
            operator, c_void_p(x.data_ptr()), c_void_p(out.data_ptr())
        )
    )
    return None if failed else functools.partial(xnn.xnn_run_operator, operator, None)
