"""Drop-in replacements for PyTorch's optimizers, loss scaler and gradient clipping."""

from lanewise.torch._adam import Adam, AdamW
from lanewise.torch._clip import (
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from lanewise.torch._scaler import GradScaler

__all__ = [
    "Adam",
    "AdamW",
    "GradScaler",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
]
