"""Calls of a fused module's children, without nn.Module's machinery where that would do nothing.

The host issues a forward pass more slowly than a GPU runs it, so these microseconds count.
"""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn import functional as F
from torch.nn.modules import module as every

_LINEAR_GLOBALS = vars(nn.modules.linear)


def runs_only_forward(module: Any) -> bool:
    return (
        not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not (every._global_forward_hooks or every._global_forward_pre_hooks)
        and not (every._global_backward_hooks or every._global_backward_pre_hooks)
        and module._compiled_call_impl is None
        and type(module).__call__ is nn.Module._wrapped_call_impl
    )


def has_pytorchs_linear_forward(cls: Any) -> bool:
    """Even nn.Linear may not, since libraries patch the class."""
    return cls.forward is nn.Linear.forward and (
        getattr(cls.forward, "__globals__", None) is _LINEAR_GLOBALS
    )


def is_bare_linear(child: Any) -> bool:
    """Whether a call of it is F.linear of its two parameters, and nothing else."""
    return (
        type(child) is nn.Linear
        and "forward" not in child.__dict__
        and has_pytorchs_linear_forward(nn.Linear)
        and "weight" in child._parameters
        and "bias" in child._parameters
        and runs_only_forward(child)
    )


def call(child: Any, x: Any) -> Any:
    if is_bare_linear(child):
        return F.linear(x, child._parameters["weight"], child._parameters["bias"])
    return child(x)
