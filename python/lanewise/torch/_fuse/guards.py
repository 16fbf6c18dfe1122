"""The checks that each call makes before it takes a fused path. They must cost next to nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lanewise import _core
from lanewise.torch._fuse.recording import Unrecognized
from lanewise.torch._support import why_unsupported

PLAIN = torch.Tensor, nn.Parameter
FLOATS = torch.float32, torch.bfloat16, torch.float16
_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE


def is_transformed() -> bool:
    """Under torch.func, forward-mode derivatives or a tracer, none of which sees our kernels."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(_PROXY) is not None
        or torch._C._get_dispatch_mode(_FAKE) is not None
    )


def is_plain(x: Any) -> bool:
    return type(x) in PLAIN and x.layout is torch.strided and not x.is_nested


def kinds_of(tensors: tuple[Any, ...]) -> bytes | None:
    """A key for each one's dtype, device, rank, width, emptiness and contiguity, or for its being
    None. There is no key for a call that cannot be fused."""
    return None if is_transformed() else _core.kinds_of(tensors, is_plain)


def require_supported(*tensors: torch.Tensor) -> None:
    for x in tensors:
        if not is_plain(x) or x.dtype not in FLOATS or x.device != tensors[0].device:
            raise Unrecognized(f"it is given a {type(x).__name__} of {x.dtype} on {x.device}")
    if (reason := why_unsupported(tensors)) is not None:
        raise Unrecognized(reason)


def giving(dtype: torch.dtype, layer: Callable[..., Any], x: torch.Tensor) -> Callable[..., Any]:
    """A layer gives its first argument's dtype. This one gives `dtype`, for arguments like x."""
    if dtype == x.dtype:
        return layer
    wide = torch.promote_types(dtype, x.dtype)
    return lambda x, *args, **kwargs: layer(x.to(wide), *args, **kwargs).to(dtype)
