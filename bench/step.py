"""The whole step (check, unscale, clip, AdamW, update the scale) beside PyTorch's fused path."""

import argparse
import math
import random
import time
from collections.abc import Callable

import torch

import lanewise as lw
import lanewise.torch as lt
from models import MODELS, Shapes
from timing import copy_bandwidth, describe, medians, print_header, print_row, synchronize

# The gradient twice; the parameter and both moments read and written.
BYTES_PER_PARAMETER = 32
SCALE = 1024.0


def pytorch_step(params: list[torch.nn.Parameter], device: str) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(params, fused=True)
    scaler = torch.amp.grad_scaler.GradScaler(device, init_scale=SCALE)
    scaler.scale(torch.ones((), device=device))

    def step() -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step


def lanewise_step(params: list[torch.nn.Parameter], device: str) -> Callable[[], None]:
    optimizer = lt.AdamW(params, max_grad_norm=1.0)
    scaler = lt.GradScaler(device, init_scale=SCALE)
    scaler.scale(torch.ones((), device=device))

    def step() -> None:
        scaler.step(optimizer)
        scaler.update()

    return step


class Workload:
    """Parameters whose gradients are set anew before each step, as PyTorch's changes them."""

    def __init__(self, shapes: Shapes, device: str) -> None:
        self.params = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
        self.values = [torch.randn_like(param) * SCALE for param in self.params]
        self.grads: list[torch.Tensor] = []
        self.order = random.Random(0)
        self.reallocate()

    def refill(self) -> None:
        torch._foreach_copy_(self.grads, self.values)

    def reallocate(self) -> None:
        """In a new order each time, so that every address changes."""
        self.grads = []
        for param in self.params:
            param.grad = None
        pairs = list(zip(self.params, self.values, strict=True))
        for param, value in self.order.sample(pairs, len(pairs)):
            param.grad = value.clone()
        self.grads = [param.grad for param in self.params if param.grad is not None]


def compare(name: str, device: str, bandwidth: float) -> None:
    shapes = MODELS[name]()
    count = sum(map(math.prod, shapes))
    work = Workload(shapes, device)
    ours, theirs = lanewise_step(work.params, device), pytorch_step(work.params, device)
    synchronize(device)
    start = time.perf_counter()
    ours()
    synchronize(device)
    first = time.perf_counter() - start

    cells: list[object] = [
        name,
        len(shapes),
        f"{count * BYTES_PER_PARAMETER / bandwidth * 1e3:.2f}",
    ]
    for prepare in (work.refill, work.reallocate):
        slow, fast = medians([theirs, ours], device, prepare)
        cells += [f"{slow * 1e3:.2f}", f"{fast * 1e3:.3f}", f"{slow / fast:.2f}"]
    allowed = 0.01 * 4 * 4 * count + 256 * len(shapes)
    print_row([*cells, f"{first:.2f}", f"{lw.scratch_bytes(device) / allowed:.1%}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown models {sorted(unknown)}; choose from {', '.join(MODELS)}")
    device = arguments.device
    names = arguments.models or [name for name in MODELS if device != "cpu" or name != "llama-1b"]

    bandwidth = copy_bandwidth(device)
    print(f"{describe(device)}; copy {bandwidth / 1e9:.0f} GB/s; times in ms\n")
    kept = ["PyTorch", "lanewise", "Times"]
    moved = [f"{column}, new gradients" for column in kept]
    print_header(["List", "Tensors", "Limit", *kept, *moved, "First step s", "Scratch, of allowed"])
    for name in names:
        compare(name, device, bandwidth)


if __name__ == "__main__":
    main()
