"""A trial of `mps` tensors, whose way to Metal rests on how PyTorch shares its buffers."""

from __future__ import annotations

import torch

from lanewise import _core


def why_trial_fails(device: torch.device) -> str | None:
    """Unscales a view with an offset and takes its norm, between two of PyTorch's operations."""
    try:
        values = torch.arange(8, dtype=torch.float32, device=device) * 2
        expected = values.clone()
        expected[3:7] *= 0.5
        found_inf = torch.zeros((), dtype=torch.float32, device=device)
        _core.unscale_(values[3:7], found_inf, 0.5)
        total = _core.norm(values, 1)
        agrees = (
            torch.equal(values, expected)
            and found_inf.item() == 0
            and total.item() == expected.sum().item()
        )
    except (RuntimeError, TypeError, ValueError) as error:
        return f"a trial on {device} failed ({error})"
    return None if agrees else f"a trial on {device} gave other results than PyTorch"
