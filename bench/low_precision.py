"""Trains the demo's GPT in float32 and in three kinds of bfloat16, and compares the losses.

The text is the source of Python's standard library. With examples/ on PYTHONPATH.
"""

import argparse
import math
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import lanewise.torch as lt
from demo.gpt import GPT
from timing import describe, print_header, print_row

RUNS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "bfloat16, stochastic rounding": (torch.bfloat16, {"rounding": "stochastic"}),
    "bfloat16, master weights": (torch.bfloat16, {"master_weights": True}),
}
WIDTH, LAYERS, CONTEXT, LR = 256, 4, 256, 5e-4
#: The curves show this many means of the losses.
POINTS = 20


def standard_library() -> torch.Tensor:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, paths))), dtype=torch.uint8)


def replayed(iteration: Callable[[], None]) -> Callable[[], None]:
    """So small a model waits for the host, unless it is a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        iteration()
    return graph.replay


def train(run: str, text: torch.Tensor, steps: int, batch: int) -> tuple[list[float], float]:
    """The curve, and the bytes a parameter of weights, gradients and state."""
    (dtype, precision), device = RUNS[run], text.device
    torch.manual_seed(0)
    model = GPT(WIDTH, LAYERS, CONTEXT).to(device, dtype)
    windows = text.unfold(0, CONTEXT + 1, 1)
    starts = torch.randint(len(windows), (steps, batch)).to(device)
    lr, losses = torch.zeros((), device=device), torch.zeros(steps, device=device)
    index = torch.zeros(1, dtype=torch.int64, device=device)
    optimizer = lt.AdamW(model.parameters(), lr, max_grad_norm=1.0, **precision)

    def iteration() -> None:
        tokens = windows[starts[index][0]].long()
        logits = model(tokens[:, :-1]).float()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses[index] = loss.detach()
        index.add_(1)

    advance: Callable[[], None] = iteration
    for step in range(steps):
        lr.fill_(LR * min((step + 1) / 100, (1 + math.cos(math.pi * step / steps)) / 2))
        if step == 3 and text.is_cuda:
            advance = replayed(iteration)
        advance()

    params = list(model.parameters())
    state = [x for own in optimizer.state.values() for x in own.values() if x.dim() > 0]
    size = sum(x.nbytes for x in params * 2 + state) / sum(x.numel() for x in params)
    return [part.mean().item() for part in losses.tensor_split(POINTS)], size


def plot(curves: dict[str, list[float]], steps: int, path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    ends = [steps * (k + 1) / POINTS for k in range(POINTS)]
    for (run, curve), style in zip(curves.items(), ["-", "-", "--", ":"], strict=True):
        axes.plot(ends[1:], curve[1:], style, label=run)
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", metavar="FILE.svg", help="needs matplotlib")
    given = parser.parse_args()
    if given.steps < POINTS:
        parser.error(f"--steps must be at least {POINTS}")
    text = standard_library().to(given.device)

    print(f"{describe(given.device)}; {len(text):,} bytes of text\n")
    quarters = [f"Loss at {given.steps * k // 4}" for k in range(1, 5)]
    print_header(["Run", "Bytes a parameter", *quarters])
    curves = {}
    for run in RUNS:
        curves[run], size = train(run, text, given.steps, given.batch)
        losses = curves[run][POINTS // 4 - 1 :: POINTS // 4]
        print_row([run, f"{size:.0f}", *(f"{loss:.3f}" for loss in losses)])
    if given.plot:
        plot(curves, given.steps, given.plot)


if __name__ == "__main__":
    main()
