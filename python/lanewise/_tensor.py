"""Making tensors."""

from __future__ import annotations

from typing import Any

from lanewise import _core, _interop


def asarray(x: Any, dtype: Any = None, device: Any = None) -> _core.Tensor:
    """`x` as a Tensor. A tensor is copied only when it is on another device.

    Numbers and lists of them become `dtype`, by default as in PyTorch: floats are float32.
    """
    name = None if dtype is None else _core.checked_dtype(dtype, "asarray: ")
    if not hasattr(x, "__dlpack__"):
        import numpy as np

        is_plain = not hasattr(x, "dtype")
        x = np.asarray(x, None if name is None else _interop.numpy_dtype(name))
        if is_plain and name is None and x.dtype == np.float64:
            x = x.astype(np.float32)
    elif _interop.is_torch(x):
        x = x.detach()  # holds on to the memory, even if the caller's tensor is given other data
    tensor = _core.import_tensor(x, device)
    if name is not None and tensor.dtype != name:
        raise TypeError(f"asarray: x has dtype {tensor.dtype}, but dtype is {name}; use cast")
    return tensor
