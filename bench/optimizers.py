"""Each optimizer's step alone, as a share of the memory limit, beside PyTorch's fastest form."""

import argparse
import inspect
from typing import Any

import torch

import lanewise.torch as lt
from models import MODELS
from timing import copy_bandwidth, describe, median_seconds, print_header, print_row

NAMES = "Adam AdamW Adagrad RMSprop Adadelta Adamax NAdam RAdam ASGD Rprop Lion LAMB"
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("SGD", {}),
    "SGD, momentum": ("SGD", {"momentum": 0.9}),
    **{name: (name, {}) for name in NAMES.split()},
}
MODES: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "stochastic": (torch.bfloat16, {"rounding": "stochastic"}),
    "master weights": (torch.bfloat16, {"master_weights": True}),
}
BUDGET = 0.03


def least_bytes(optimizer: torch.optim.Optimizer, params: list[torch.Tensor]) -> int:
    """The gradient is read; the rest is read and written. LAMB's second pass reads that again."""
    state = [x for own in optimizer.state.values() for x in own.values() if x.dim() > 0]
    passes = 3 if isinstance(optimizer, lt.LAMB) else 2
    return sum(x.nbytes for x in params) + passes * sum(x.nbytes for x in params + state)


def pytorch_cell(name: str, params: list[torch.Tensor], device: str, **options: Any) -> str:
    if not hasattr(torch.optim, name):
        return ""
    kind = getattr(torch.optim, name)
    can_fuse = "fused" in inspect.signature(kind).parameters
    if name == "Adagrad" and device != "cpu":
        can_fuse = False
    optimizer = kind(params, **options, **{"fused" if can_fuse else "foreach": True})
    return f"{median_seconds(optimizer.step, device, budget=BUDGET) * 1e3:.2f}"


def compare(model: str, device: str, bandwidth: float, labels: list[str]) -> None:
    lists = {}
    for dtype in torch.float32, torch.bfloat16:
        lists[dtype] = [torch.randn(shape, dtype=dtype, device=device) for shape in MODELS[model]()]
        for param in lists[dtype]:
            param.grad = torch.randn_like(param)

    print(f"\n{model}\n")
    print_header(["Optimizer", "PyTorch, float32", *MODES])
    for label in labels:
        name, options = OPTIMIZERS[label]
        cells = [label, pytorch_cell(name, lists[torch.float32], device, **options)]
        for dtype, precision in MODES.values():
            optimizer = getattr(lt, name)(lists[dtype], **options, **precision)
            seconds = median_seconds(optimizer.step, device, budget=BUDGET)
            share = least_bytes(optimizer, lists[dtype]) / bandwidth / seconds
            cells.append(f"{seconds * 1e3:.2f} ({share:.0%})")
            optimizer.state.clear()
        print_row(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device = arguments.device
    bandwidth = copy_bandwidth(device)
    print(f"{describe(device)}; copy {bandwidth / 1e9:.0f} GB/s; ms (share of the limit)")
    for model in arguments.models or (["resnet50"] if device == "cpu" else ["llama-1b", "gpt2"]):
        compare(model, device, bandwidth, arguments.optimizers)


if __name__ == "__main__":
    main()
