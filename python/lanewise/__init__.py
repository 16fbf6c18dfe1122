"""Element-wise kernels over one tensor or ten thousand, with the same bits on every device."""

import sys

from lanewise import _core, _operation, _versions
from lanewise._core import (
    Blocks,
    Device,
    Quantized,
    Tensor,
    Value,
    assign,
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    concat,
    dequantize,
    detach,
    devices,
    element_index,
    empty,
    get_num_threads,
    get_simd_target,
    index,
    per_block,
    quantize,
    quantize_blocks,
    raise_if,
    random_bits,
    require,
    scratch_bytes,
    set_num_threads,
    set_simd_target,
    simd_targets,
    skip_if,
    split,
    synchronize,
    tensor_index,
    uniform,
    unscale_,
    update_scale_,
)
from lanewise._cross_entropy import cross_entropy
from lanewise._kernel import Kernel, kernel
from lanewise._operation import amax, amin, mean, norm, sum
from lanewise._tensor import asarray

__version__ = "0.2.0"

# The registry's functions. The build writes __init__.pyi, which shows them to type checkers.
globals().update(_operation.FUNCTIONS)

__all__ = sorted(name for name, value in globals().items() if name[0] != "_" and callable(value))

for _folder in filter(None, sys.path):
    _core.add_package_folder(_folder)

# torch.export.load needs the operator, but importing lanewise never imports PyTorch.
if hasattr(sys.modules.get("torch"), "export") and _versions.why_too_old("torch") is None:
    import lanewise._autograd.calls as _calls
