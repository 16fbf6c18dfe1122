"""Which tensors our kernels take, and how."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable

import torch

from lanewise import _core
from lanewise.torch import _mps
from lanewise.torch._sharding import local, placements

# PyTorch on ROCm calls its devices "cuda".
_BACKENDS = {
    "cpu": "cpu",
    "cuda": "hip" if torch.version.hip else "cuda",
    "mps": "metal",
    "xpu": "sycl",
}


@functools.cache
def _why_no_backend(device: torch.device) -> str | None:
    if device.type not in _BACKENDS:
        return f"{device} has no back end"
    try:  # this opens the one device, where a list of devices would load every driver
        _core.scratch_bytes(f"{_BACKENDS[device.type]}:{device.index or 0}")
    except (RuntimeError, ValueError) as error:
        return f"{device} has no back end ({error})"
    return _mps.why_trial_fails(device) if device.type == "mps" else None


def why_unsupported(tensors: Iterable[torch.Tensor]) -> str | None:
    """What keeps our kernels from these tensors, if anything does."""
    for given in tensors:
        if any(place.is_partial() for place in placements(given) or ()):
            return "a DTensor holds partial sums"
        tensor = local(given)
        if tensor.layout != torch.strided:
            return "a tensor is sparse"
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return f"a {type(tensor).__name__} is not plain memory"
        if (reason := _why_no_backend(tensor.device)) is not None:
            return reason
    return None


@functools.cache
def warn_of_fallback(operation: str, reason: str) -> None:
    """Warns once."""
    warnings.warn(f"{operation}: {reason}, so PyTorch's own code runs instead", stacklevel=3)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as pairs of reals."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A view that is contiguous if the tensor has neither gaps nor repeats."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def by_device(tensors: Iterable[torch.Tensor]) -> dict[torch.device, list[torch.Tensor]]:
    """The tensors' memory as real tensors, for work that does not depend on signs."""
    groups = defaultdict(list)
    for tensor in map(local, tensors):
        stored = tensor._neg_view() if tensor.is_neg() else tensor
        groups[tensor.device].append(as_real(stored.conj() if stored.is_conj() else stored))
    return groups
