"""The clipping functions of torch.nn.utils."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Generator, Iterable

import torch

from lanewise import _core
from lanewise.torch._sharding import Ranks, whole
from lanewise.torch._support import by_device, warn_of_fallback, why_unsupported

Tensors = torch.Tensor | Iterable[torch.Tensor]


def _listed(tensors: Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [grad for parameter in parameters if (grad := parameter.grad) is not None]


def _falls_back(operation: str, reason: str | None) -> bool:
    if reason is not None:
        warn_of_fallback(operation, reason)
    return reason is not None


def _norm(tensors: list[torch.Tensor], order: float) -> torch.Tensor:
    norms: list[torch.Tensor] = [_core.norm(part, order) for part in by_device(tensors).values()]
    return norms[0] if len(norms) == 1 else _norm([n.to(norms[0].device) for n in norms], order)


def _sharded_norm(tensors: list[torch.Tensor], order: float, ranks: Ranks) -> torch.Tensor:
    """A tensor that n ranks hold counts 1 / n on each."""
    parts = defaultdict(list)
    for tensor, copies in zip(tensors, ranks.copies, strict=True):
        parts[copies].append(tensor)
    norms = [_norm(part, order) * copies ** (-1 / order) for copies, part in parts.items()]
    return _norm([ranks.gather(_norm(norms, order))], order)


def get_total_norm(
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """The norm of all the tensors together, in float32, or in float64 if any tensor is.

    With a `dtype`, the norm has that dtype, and is computed in at least its precision.
    """
    tensors, order = _listed(tensors), float(norm_type)
    if dtype is not None:
        if dtype.to_real() == torch.float64:
            tensors = [t.detach().to(torch.promote_types(t.dtype, dtype)) for t in tensors]
        return get_total_norm(tensors, order, error_if_nonfinite, foreach).to(dtype.to_real())
    if not tensors:
        return torch.tensor(0.0)
    reason = why_unsupported(tensors) if order > 0 else "the order is not positive"
    if _falls_back("get_total_norm", reason):
        return torch.nn.utils.get_total_norm(tensors, order, error_if_nonfinite, foreach)

    if order != 2:  # only the 2-norm of a complex tensor is that of its pairs of reals
        tensors = [t.detach().abs() if t.is_complex() else t for t in tensors]
    ranks = Ranks.of(tensors)
    total = _norm(tensors, order) if ranks is None else _sharded_norm(tensors, order, ranks)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The total norm of order {order} for gradients from `parameters` is non-finite, so "
            "it cannot be clipped. To scale by it anyway, set `error_if_nonfinite=False`"
        )
    return total if ranks is None else ranks.replicated(total)


def norm_of(grads: Iterable[torch.Tensor]) -> torch.Tensor:
    """The 2-norm of gradients that may be sparse or sharded, as a plain tensor."""
    return whole(get_total_norm([g.coalesce().values() if g.is_sparse else g for g in grads]))


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: torch.Tensor, foreach: bool | None = None
) -> None:
    """Multiplies the gradients by min(1, max_norm / (total_norm + 1e-6))."""
    parameters = _listed(parameters)
    grads, norm = _gradients(parameters), whole(total_norm)
    if _falls_back("clip_grads_with_norm_", why_unsupported([*grads, norm])):
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total_norm, foreach)
        return
    for device, part in by_device(grads).items():
        _core.clip_grads_with_norm_(part, float(max_norm), norm.to(device))


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Clips the gradients by their total norm, and returns that norm as it was before."""
    is_generator, parameters = isinstance(parameters, Generator), _listed(parameters)
    if is_generator and not parameters:  # most likely one that has been used up
        warnings.warn(
            "`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=2
        )
    total_norm = get_total_norm(_gradients(parameters), norm_type, error_if_nonfinite, foreach)
    clip_grads_with_norm_(parameters, max_norm, total_norm, foreach)
    return total_norm


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamps the gradients to [-clip_value, clip_value]."""
    parameters = _listed(parameters)
    grads = _gradients(parameters)
    if _falls_back("clip_grad_value_", why_unsupported(grads)):
        torch.nn.utils.clip_grad_value_(parameters, clip_value, foreach)
        return
    for part in by_device(grads).values():
        _core.clip_grad_value_(part, float(clip_value))
