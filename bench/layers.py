"""Layers written as users' kernels, forward and backward, beside PyTorch; and a call's host time.

python bench/layers.py [--device cpu] [--elements 268435456] [--only rms_norm] [--compile]
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import lanewise as lw
from timing import copy_bandwidth, describe, print_header, print_row, synchronize


@lw.kernel
def rms_norm(x: lw.Value, weight: lw.Value, *, eps: Any = 1e-6) -> Any:
    return x * lw.rsqrt(lw.mean(x * x, axis=-1) + eps) * weight


@lw.kernel
def bias_gelu(x: lw.Value, bias: lw.Value) -> Any:
    return lw.gelu(x + bias)


@lw.kernel
def swiglu(gate: lw.Value, up: lw.Value) -> Any:
    return lw.silu(gate) * up


class Layer(NamedTuple):
    name: str
    width: int
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    #: Whether the second input is as large as the first, rather than one row.
    is_gated: bool = False

    def moved(self) -> tuple[int, int]:
        """The full-size tensors that the forward and the backward must read or write."""
        return (3, 5) if self.is_gated else (2, 3)


LAYERS = [
    *(
        Layer("rms_norm", width, rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6))
        for width in (128, 2048, 8192)
    ),
    Layer("gelu(x + bias)", 4096, bias_gelu, lambda x, bias: F.gelu(x + bias)),
    Layer("swiglu", 4096, swiglu, lambda gate, up: F.silu(gate) * up, is_gated=True),
]


def seconds(call: Callable[[], object], device: str) -> float:
    """The median of several runs of calls in a row. On a GPU that is the device's time."""
    calls = 1 if device == "cpu" else 10
    times = []
    for _ in range(8):
        call()  # so that the device is busy when the clock starts
        if device == "cpu":
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
            continue
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        for _ in range(calls):
            call()
        end.record()
        synchronize(device)
        times.append(begin.elapsed_time(end) / 1e3 / calls)
    return statistics.median(times[1:])


def inputs_for(layer: Layer, elements: int, device: str) -> list[torch.Tensor]:
    shape = max(elements // layer.width, 1), layer.width
    shapes = shape, shape if layer.is_gated else shape[1:], shape
    return [torch.randn(s, dtype=torch.bfloat16, device=device).requires_grad_() for s in shapes]


def shares(layer: Layer, function: Any, elements: int, device: str, bandwidth: float) -> str:
    *inputs, seed = inputs_for(layer, elements, device)
    y = function(*inputs)
    calls = (
        functools.partial(function, *inputs),
        functools.partial(torch.autograd.grad, y, inputs, seed.detach(), retain_graph=True),
    )
    pairs = zip(calls, layer.moved(), strict=True)
    return " / ".join(
        f"{100 * n * y.nbytes / bandwidth / seconds(call, device):.0f}" for call, n in pairs
    )


def host_microseconds(functions: list[Any], device: str) -> list[list[float]]:
    """Forward and backward of a small SwiGLU for each function. They take turns."""
    *inputs, seed = inputs_for(LAYERS[-1]._replace(width=16), 16, device)
    seed = seed.detach()
    rounds = []
    for _ in range(25):
        for function in functions:
            synchronize(device)
            start = time.perf_counter()
            results = [function(*inputs) for _ in range(100)]
            middle = time.perf_counter()
            for y in results:
                torch.autograd.grad(y, inputs, seed)
            rounds.append([1e4 * (middle - start), 1e4 * (time.perf_counter() - middle)])
    each = [rounds[k :: len(functions)] for k in range(len(functions))]
    return [[statistics.median(times) for times in zip(*own, strict=True)] for own in each]


def main(device: str, elements: int = 0, only: str = "", compiles: bool = False) -> None:
    elements = elements or 1 << (25 if device == "cpu" else 28)
    bandwidth = copy_bandwidth(device)
    print(f"{describe(device)}; copy {bandwidth / 1e9:.0f} GB/s; {elements} bfloat16 elements\n")
    print_header(
        ["% of the limit, forward / backward", "lanewise", "PyTorch", *["torch.compile"] * compiles]
    )
    for layer in (layer for layer in LAYERS if only in layer.name):
        functions = [layer.ours, layer.theirs]
        if compiles:
            torch.compiler.reset()
            torch._functorch.config.donated_buffer = False  # the backward runs many times
            functions.append(torch.compile(layer.theirs))
        cells = [shares(layer, f, elements, device, bandwidth) for f in functions]
        print_row([f"{layer.name}, {layer.width}", *cells])

    print()
    print_header(["Host µs of a small SwiGLU that records a gradient", "forward", "backward"])
    times = host_microseconds([LAYERS[-1].ours, LAYERS[-1].theirs], device)
    for name, (forward, backward) in zip(("lanewise", "PyTorch"), times, strict=True):
        print_row([name, f"{forward:.1f}", f"{backward:.1f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--elements", type=int, default=0)
    parser.add_argument("--only", default="")
    parser.add_argument("--compile", action="store_true")
    given = parser.parse_args()
    main(given.device, given.elements, given.only, given.compile)
