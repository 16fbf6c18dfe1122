"""The way in for torch.compile. Importing it loads Dynamo, which takes a while."""

from __future__ import annotations

from typing import Any

import torch

from lanewise import _operation
from lanewise._autograd import calls  # noqa: F401 (its operator must exist before a trace begins)

# A graph may outlive every other reference to a kernel.
_kept: dict[str, Any] = {}


def call_by_key(key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo does not look inside. The compiler's next stage runs it on stand-in tensors."""
    return _kept.setdefault(key, _operation.by_key[key])(*args, **kwargs)


torch.compiler.allow_in_graph(call_by_key)
