"""torch.nn's norms, on lanewise's kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import lanewise as lw


def _over_last_axes(
    module: RMSNorm | LayerNorm,
    original: Callable[[torch.Tensor], torch.Tensor],
    norm: Callable[..., Any],
    x: torch.Tensor,
    *parameters: torch.Tensor | None,
) -> Any:
    """Runs `norm(x, *parameters)` with the module's axes as one."""
    shape = module.normalized_shape
    if x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{type(module).__name__}: x has shape {tuple(x.shape)}, but must end in {shape}"
        )
    if x.dtype.itemsize < 4 and torch.is_autocast_enabled(x.device.type):
        # Whether autocast widens a norm depends on the device and on the release.
        x = x.to(original(x.new_empty((0, *shape))).dtype)
    # PyTorch's result is contiguous whatever the argument is, and callers take views of it.
    if len(shape) == 1:
        return norm(x, *parameters).contiguous()
    y = norm(x.flatten(-len(shape)), *(p if p is None else p.flatten() for p in parameters))
    return y.contiguous().unflatten(-1, shape)


class RMSNorm(torch.nn.RMSNorm):
    """torch.nn.RMSNorm, with its arguments and its state."""

    def forward(self, x: torch.Tensor) -> Any:
        return _over_last_axes(self, super().forward, self._norm, x, self.weight)

    def _norm(self, x: torch.Tensor, weight: torch.Tensor | None) -> Any:
        computed = torch.promote_types(x.dtype, torch.float32)
        return lw.rms_norm(x, weight, torch.finfo(computed).eps if self.eps is None else self.eps)


class LayerNorm(torch.nn.LayerNorm):
    """torch.nn.LayerNorm, with its arguments and its state."""

    def forward(self, input: torch.Tensor) -> Any:
        return _over_last_axes(self, super().forward, self._norm, input, self.weight, self.bias)

    def _norm(self, x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None) -> Any:
        return lw.layer_norm(x, weight, bias, self.eps)
