"""Element-wise kernels over one tensor or ten thousand, with the same bits on every device."""

import sys

from lanewise import _core
from lanewise._core import (
    Device,
    Tensor,
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    devices,
    empty,
    get_num_threads,
    get_simd_target,
    norm,
    scratch_bytes,
    set_num_threads,
    set_simd_target,
    simd_targets,
    synchronize,
    unscale_,
    update_scale_,
)
from lanewise._tensor import asarray

__all__ = [
    "Device",
    "Tensor",
    "asarray",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "devices",
    "empty",
    "get_num_threads",
    "get_simd_target",
    "norm",
    "scratch_bytes",
    "set_num_threads",
    "set_simd_target",
    "simd_targets",
    "synchronize",
    "unscale_",
    "update_scale_",
]

for _folder in filter(None, sys.path):
    _core.add_package_folder(_folder)
