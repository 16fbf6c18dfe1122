"""The way in for torch.compile. Importing it loads Dynamo, which takes a while."""

from __future__ import annotations

from typing import Any

import torch

from lanewise import _operation
from lanewise._autograd import calls  # noqa: F401 (its operator must exist before a trace begins)


def call_by_key(
    key: str, args: tuple[Any, ...], kwargs: dict[str, Any], by_size: bool = False
) -> Any:
    """Dynamo does not look inside. The compiler's next stage runs it on stand-in tensors."""
    operation = _operation.by_key.get(key)
    if operation is None:
        raise RuntimeError(
            f"{key.partition('#')[0]}: this graph of Dynamo's refers to a kernel that is gone, or "
            "that another process had; use torch.export for a graph that is to be saved"
        )
    return (operation._by_size() if by_size else operation)(*args, **kwargs)


torch.compiler.allow_in_graph(call_by_key)
