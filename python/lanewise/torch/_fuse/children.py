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
    own = module.__dict__  # a module's attributes are slow to read, since it has __getattr__
    return (
        not (own["_forward_hooks"] or own["_forward_pre_hooks"])
        and not (own["_backward_hooks"] or own["_backward_pre_hooks"])
        and not (every._global_forward_hooks or every._global_forward_pre_hooks)
        and not (every._global_backward_hooks or every._global_backward_pre_hooks)
        and own.get("_compiled_call_impl") is None
        and type(module).__call__ is nn.Module._wrapped_call_impl
    )


def has_pytorchs_linear_forward(cls: Any) -> bool:
    """Even nn.Linear may not, since libraries patch the class."""
    return cls.forward is nn.Linear.forward and (
        getattr(cls.forward, "__globals__", None) is _LINEAR_GLOBALS
    )


def call(child: Any, x: Any) -> Any:
    """A call of an nn.Linear is F.linear of its two parameters, unless something has changed it."""
    if type(child) is nn.Linear and has_pytorchs_linear_forward(nn.Linear):
        own = child.__dict__
        held = own["_parameters"]
        is_shadowed = "forward" in own or "weight" in own or "bias" in own
        if not is_shadowed and "weight" in held and "bias" in held and runs_only_forward(child):
            return F.linear(x, held["weight"], held["bias"])
    return child(x)
