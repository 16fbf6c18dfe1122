"""The layers, forward and backward, beside PyTorch and Liger; and a call's host time.

python bench/layers.py [--device cpu] [--elements 268435456] [--only rms_norm] [--peers ...]
"""

import argparse
import functools
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import lanewise as lw
from lanewise.torch._loss import _Options
from timing import copy_bandwidth, describe, installed, print_header, print_row, synchronize

HEADS, CONTEXT = 16, 1024
#: The cycles for which a GPU waits, so that a slow host has queued its calls when the clock starts.
HEAD_START = 10_000_000


@lw.kernel
def bias_gelu(x: lw.Value, bias: lw.Value) -> Any:
    return lw.gelu(x + bias)


def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def liger(name: str, *fixed: Any, **options: Any) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        functional = importlib.import_module("liger_kernel.transformers.functional")
        return getattr(functional, f"liger_{name}")(*inputs, *fixed, **options)

    return call


class Layer(NamedTuple):
    name: str
    width: int
    #: A letter for each: see `inputs_for`.
    inputs: str
    #: The tensors as large as the first input that must move, forward and backward. With one
    #: number, the two passes are timed together.
    moved: tuple[int, ...]
    lanewise: Callable[..., Any]
    eager: Callable[..., Any]
    liger: Callable[..., Any] | None = None


SWIGLU = Layer("swiglu", 4096, "xx", (3, 5), lw.swiglu, lambda a, b: F.silu(a) * b, liger("swiglu"))
LOSS = Layer(
    "cross_entropy",
    131072,
    "xc",
    (2,),
    lw.cross_entropy,
    lambda x, target: F.cross_entropy(x.float(), target),
    liger("cross_entropy"),
)
LAYERS = [
    *(
        Layer(
            "rms_norm",
            width,
            "xw",
            (2, 3),
            lw.rms_norm,
            lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
            liger("rms_norm", 1e-6),
        )
        for width in (128, 2048, 8192)
    ),
    Layer(
        "layer_norm",
        4096,
        "xww",
        (2, 3),
        lw.layer_norm,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        liger("layer_norm", 1e-5),
    ),
    Layer("softmax", 4096, "x", (2, 3), lw.softmax, lambda x: x.softmax(-1), liger("softmax")),
    Layer("gelu(x + bias)", 4096, "xw", (2, 3), bias_gelu, lambda x, bias: F.gelu(x + bias)),
    SWIGLU,
    *(Layer("rope", width, "htt", (2, 2), lw.rope, rope) for width in (64, 128)),
    LOSS,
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
        torch.cuda._sleep(HEAD_START)
        begin.record()
        for _ in range(calls):
            call()
        end.record()
        synchronize(device)
        times.append(begin.elapsed_time(end) / 1e3 / calls)
    return statistics.median(times[1:])


def inputs_for(layer: Layer, elements: int, device: str) -> list[torch.Tensor]:
    """x: rows; w: a weight; c: a class for each row; h: attention's heads; t: a table."""
    rows, width = max(elements // layer.width, 1), layer.width
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    batch = max(rows // HEADS // CONTEXT, 1)
    make = {
        "x": lambda: random(rows, width).requires_grad_(),
        "w": lambda: random(width).requires_grad_(),
        "c": lambda: torch.randint(width, [rows], device=device),
        "h": lambda: random(batch, CONTEXT, HEADS, width).transpose(1, 2).requires_grad_(),
        "t": lambda: random(CONTEXT, width),
    }
    return [make[kind]() for kind in layer.inputs]


def shares(layer: Layer, function: Any, elements: int, device: str, bandwidth: float) -> str:
    inputs = inputs_for(layer, elements, device)
    sources = [x for x in inputs if x.requires_grad]
    y = function(*inputs)
    seed = torch.randn_like(y) if y.ndim else None
    calls: list[Callable[[], object]] = [
        functools.partial(function, *inputs),
        functools.partial(torch.autograd.grad, y, sources, seed, retain_graph=True),
    ]
    if len(layer.moved) == 1:
        calls = [lambda: torch.autograd.grad(function(*inputs), sources)]
    return " / ".join(
        f"{100 * n * inputs[0].nbytes / bandwidth / seconds(call, device):.0f}"
        for call, n in zip(calls, layer.moved, strict=True)
    )


def share_between_products(elements: int, device: str, bandwidth: float) -> str:
    """Of what linear_cross_entropy does to a chunk of logits."""
    logits, target = (x.detach() for x in inputs_for(LOSS, elements, device))
    incoming = torch.ones(len(target), device=device)
    call = functools.partial(_Options(None, -100, "sum", 0, None).losses, logits, target, incoming)
    return f"{100 * 2 * logits.nbytes / bandwidth / seconds(call, device):.0f}"


def host_microseconds(functions: list[Any], device: str) -> list[list[float]]:
    """Forward and backward of a small SwiGLU for each function. They take turns."""
    inputs = inputs_for(SWIGLU._replace(width=16), 16, device)
    seed = torch.randn_like(inputs[0])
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


def function_of(layer: Layer, peer: str) -> Any:
    if peer != "compile":
        return getattr(layer, peer)
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # the backward runs many times
    return torch.compile(layer.eager)


def main(device: str, elements: int, only: str, peers: Sequence[str]) -> None:
    elements = elements or 1 << (25 if device == "cpu" else 28)
    bandwidth = copy_bandwidth(device)
    print(f"{describe(device)}; copy {bandwidth / 1e9:.0f} GB/s; {elements} bfloat16 elements\n")
    peers = ["lanewise", *(p for p in peers if p != "liger" or installed("liger_kernel", device))]
    print_header(["% of the limit, forward / backward", *peers])
    for layer in (layer for layer in LAYERS if only in layer.name):
        functions = (function_of(layer, peer) for peer in peers)
        cells = [shares(layer, f, elements, device, bandwidth) if f else "" for f in functions]
        print_row([f"{layer.name}, {layer.width}", *cells])
    if only in LOSS.name:
        share = share_between_products(elements, device, bandwidth)
        print_row(["the same in linear_cross_entropy", share, *[""] * (len(peers) - 1)])

    print()
    print_header(["Host µs of a small SwiGLU that records a gradient", "forward", "backward"])
    times = host_microseconds([SWIGLU.lanewise, SWIGLU.eager], device)
    for name, (forward, backward) in zip(("lanewise", "PyTorch"), times, strict=True):
        print_row([name, f"{forward:.1f}", f"{backward:.1f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--elements", type=int, default=0)
    parser.add_argument("--only", default="")
    peers = ["eager", "compile", "liger"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    given = parser.parse_args()
    main(given.device, given.elements, given.only, given.peers)
