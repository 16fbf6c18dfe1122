"""Trains a GPT with float32 state and with 8-bit state, from three seeds, and compares the losses.

The text is the source of Python's standard library and of PyTorch, as tokens of a vocabulary that
is trained on it. All 24 runs go side by side. Needs `tokenizers`, and examples/ on PYTHONPATH.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import random
import statistics
import sysconfig
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import lanewise.torch as lt
from demo.gpt import GPT
from timing import describe, print_header, print_row, synchronize

PARAMETERS = {"float32": None, "bfloat16": "stochastic"}  # with their rounding
BETAS = 0.95, 0.999
STATES = {"float32": None, "8 bits": 8}
SEEDS = 3
LR = 1e-3
#: The curves show this many means of the losses.
POINTS = 40

Result = dict[str, Any]


def tokens_of_sources(vocabulary: int, files: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The text to train on, and that of the files which are held out."""
    from tokenizers import ByteLevelBPETokenizer

    roots = Path(sysconfig.get_path("stdlib")), Path(torch.__file__).parent
    paths = [p for root in roots for p in sorted(root.rglob("*.py")) if p.stat().st_size < 200_000]
    random.Random(0).shuffle(paths)
    with ThreadPoolExecutor() as pool:
        texts = list(pool.map(lambda path: path.read_text(errors="replace"), paths[:files]))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[::8], vocabulary, show_progress=False)
    parts = [torch.tensor(each.ids, dtype=torch.int32) for each in tokenizer.encode_batch(texts)]
    held_out = max(len(parts) // 50, 2)
    return torch.cat(parts[held_out:]), torch.cat(parts[:held_out])


class Run:
    """On a GPU it has a stream of its own, and a whole iteration is one CUDA graph."""

    def __init__(self, label: Result, text: torch.Tensor, given: argparse.Namespace) -> None:
        self.label, self.given, device = label, given, text.device
        self.stream = torch.cuda.Stream() if text.is_cuda else None
        torch.manual_seed(label["seed"])  # so the two kinds of state see the same weights and text
        with self.on_stream(), device:
            self.model = GPT(given.width, given.layers, given.context, vocabulary=given.vocabulary)
            self.model.to(getattr(torch, label["parameters"]))
            self.windows = text.unfold(0, given.context + 1, 1)
            self.starts = torch.randint(len(self.windows), (given.steps, given.batch))
            self.rates, self.losses = torch.zeros(2, given.steps)
            self.index, self.lr = torch.zeros(1, dtype=torch.int64), torch.zeros(())
        self.optimizer = lt.AdamW(
            self.model.parameters(),
            self.lr,
            (0.9, label["beta2"]),
            max_grad_norm=1.0,
            rounding=PARAMETERS[label["parameters"]],
            seed=label["seed"],
            state_dtype=torch.float32,
            state_bits=STATES[label["state"]],
        )
        self.advance: Callable[[], None] = self.iterate

    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext()

    def loss_of(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, tokens.is_cuda, False):
            logits = self.model(tokens[:, :-1]).flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits.float(), tokens[:, 1:].flatten().long())

    def iterate(self) -> None:
        self.lr.copy_(self.rates[self.index][0])
        loss = self.loss_of(self.windows[self.starts[self.index][0]])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.losses[self.index] = loss.detach()
        self.index.add_(1)

    def schedule(self, steps: int) -> None:
        """A warm-up, which is the same whatever `steps` is, and then half a cosine."""
        warm_up = self.given.warm_up
        falling = (1 + torch.linspace(0, math.pi, steps - warm_up).cos()) / 2
        with self.on_stream():
            self.rates[:steps] = LR * torch.cat([torch.arange(1, warm_up + 1) / warm_up, falling])

    def capture(self) -> None:
        if self.stream is not None:
            graph = torch.cuda.CUDAGraph()
            with self.on_stream():
                graph.capture_begin()
                self.iterate()
                graph.capture_end()
            self.advance = graph.replay

    @torch.no_grad()
    def result(self, steps: int, held_out: torch.Tensor) -> Result:
        size = self.given.context + 1
        batches = held_out.unfold(0, size, size).split(64)
        loss = sum(self.loss_of(x).item() * len(x) for x in batches) / sum(map(len, batches))
        curve = [part.mean().item() for part in self.losses[:steps].tensor_split(POINTS)]
        skipped = int(self.optimizer.skipped_steps)
        return self.label | {"steps": steps, "loss": loss, "curve": curve, "skipped": skipped}


def advance(runs: list[Run], steps: int, device: str) -> float:
    """Gives the seconds for a step of them all."""
    synchronize(device)
    start = time.perf_counter()
    for _, run in itertools.product(range(steps), runs):
        with run.on_stream():
            run.advance()
    synchronize(device)
    return (time.perf_counter() - start) / steps


def train(given: argparse.Namespace) -> list[Result]:
    deadline, device = time.perf_counter() + given.seconds, given.device
    torch.backends.cuda.enable_cudnn_sdp(False)  # it takes seconds to compile
    text, held_out = (x.to(device) for x in tokens_of_sources(given.vocabulary, given.files))
    synchronize(device)
    runs = [
        Run({"parameters": dtype, "beta2": beta2, "state": state, "seed": seed}, text, given)
        for dtype, beta2, state, seed in itertools.product(PARAMETERS, BETAS, STATES, range(SEEDS))
    ]
    size = sum(x.numel() for x in runs[0].model.parameters())
    print(f"{describe(device)}; {size:,} parameters; {len(text):,} tokens of text", flush=True)

    for run in runs:
        run.schedule(given.steps)
    advance(runs, 2, device)
    for run in runs:
        run.capture()
    advance(runs, 2, device)
    each = advance(runs, given.warm_up - 4, device)
    affordable = given.warm_up + (deadline - time.perf_counter()) / each
    steps = max(int(min(given.steps, affordable)), given.warm_up + 2, POINTS)
    print(
        f"{steps:,} steps of {given.batch} x {given.context} tokens, {each * 1e3:.1f} ms for all\n"
    )
    for run in runs:
        run.schedule(steps)
    advance(runs, steps - given.warm_up, device)
    return [run.result(steps, held_out) for run in runs]


def pick(results: list[Result], key: str, *label: object) -> list[Any]:
    return [r[key] for r in results if (r["parameters"], r["beta2"], r["state"]) == label]


def print_table(results: list[Result]) -> None:
    names = [f"Held-out loss, state of {state}" for state in STATES]
    print_header(["Parameters", "beta2", *names, "Difference of the means", "float32's spread"])
    for case in itertools.product(PARAMETERS, BETAS):
        wide, coded = (pick(results, "loss", *case, state) for state in STATES)
        cells = [", ".join(f"{loss:.3f}" for loss in losses) for losses in (wide, coded)]
        difference = statistics.mean(coded) - statistics.mean(wide)
        print_row([*case, *cells, f"{difference:+.3f}", f"{max(wide) - min(wide):.3f}"])


def plot(results: list[Result], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, grid = pyplot.subplots(2, 2, sharex=True, sharey=True, layout="constrained")
    figure.set_size_inches(8, 5.5)
    ends = [results[0]["steps"] * (k + 1) / POINTS for k in range(POINTS)]
    for axes, case in zip(grid.flat, itertools.product(PARAMETERS, BETAS), strict=True):
        for state, style in zip(STATES, ["-", "--"], strict=True):
            curves = torch.tensor(pick(results, "curve", *case, state))[:, 2:]
            axes.plot(ends[2:], curves.mean(0), style, label=f"state of {state}")
            axes.fill_between(ends[2:], *curves.aminmax(dim=0), alpha=0.2)
        axes.set(title="{} parameters, beta2 {}".format(*case), xlabel="step")
        axes.set(ylabel="training loss")
        axes.label_outer()
    grid[0, 1].legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"steps": 10_000, "warm-up": 200, "batch": 16, "context": 128}
    for name, default in (sizes | {"width": 256, "layers": 6, "vocabulary": 8192}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seconds", type=float, default=math.inf, help="takes fewer steps to fit")
    parser.add_argument("--files", type=int, help="reads only so many")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", type=Path, metavar="FILE.json")
    parser.add_argument("--load", type=Path, metavar="FILE.json", help="and runs nothing")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="needs matplotlib")
    given = parser.parse_args()
    if given.warm_up < 5 or given.steps < max(given.warm_up + 2, POINTS):
        parser.error(f"--warm-up must be at least 5, and --steps more, and at least {POINTS}")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # so that the streams overlap

    results = json.loads(given.load.read_text()) if given.load else train(given)
    if given.save:
        given.save.write_text(json.dumps(results))
    print_table(results)
    if given.plot:
        plot(results, given.plot)


if __name__ == "__main__":
    main()
