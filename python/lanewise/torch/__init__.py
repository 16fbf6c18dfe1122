"""Drop-in replacements for PyTorch's layers, optimizers, loss scaler and gradient clipping."""

from lanewise.torch import _check_version  # noqa: F401

# isort: split
from lanewise._autograd import calls as _calls  # noqa: F401 (torch.export.load needs its operator)
from lanewise.torch._averaging import get_ema_multi_avg_fn
from lanewise.torch._clip import (
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from lanewise.torch._fuse import fuse, unfuse
from lanewise.torch._joint import Joint
from lanewise.torch._kernel_optimizer import KernelOptimizer
from lanewise.torch._loss import linear_cross_entropy
from lanewise.torch._matrix_optimizers import Adafactor, Muon
from lanewise.torch._modules import LayerNorm, RMSNorm
from lanewise.torch._multi_tensor import (
    MultiTensorApply,
    multi_tensor_adam,
    multi_tensor_applier,
    multi_tensor_axpby,
    multi_tensor_l2norm,
    multi_tensor_scale,
)
from lanewise.torch._optimizers import (
    ASGD,
    LAMB,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    FusedAdam,
    Lion,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)
from lanewise.torch._scaler import GradScaler
from lanewise.torch._trainers import fuse_step

__all__ = [
    "ASGD",
    "LAMB",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "FusedAdam",
    "GradScaler",
    "Joint",
    "KernelOptimizer",
    "LayerNorm",
    "Lion",
    "MultiTensorApply",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSNorm",
    "RMSprop",
    "Rprop",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "fuse",
    "fuse_step",
    "get_ema_multi_avg_fn",
    "get_total_norm",
    "linear_cross_entropy",
    "multi_tensor_adam",
    "multi_tensor_applier",
    "multi_tensor_axpby",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "unfuse",
]
