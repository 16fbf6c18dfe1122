"""What `x.dtype` gives, for a Tensor and for a kernel's Value."""

from __future__ import annotations

import sys
from typing import Any

from lanewise import _interop


def _comparable(x: object) -> object:
    """The name of a library's dtype, or of a scalar type such as np.float32. Otherwise `x`."""
    libraries = filter(None, map(sys.modules.get, ("torch", "numpy")))
    is_dtype = isinstance(x, (type, *(library.dtype for library in libraries)))
    return _interop.dtype_name(x) if is_dtype else x


class DTypeName(str):
    """A dtype's name, which also equals PyTorch's and NumPy's own objects for that dtype."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, _comparable(other))

    def __ne__(self, other: object) -> bool:
        return str.__ne__(self, _comparable(other))

    def __reduce__(self) -> tuple[Any, ...]:
        """A file gets the plain name, which loads without lanewise."""
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> DTypeName:
        return self
