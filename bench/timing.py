"""How every benchmark measures: warm, by the wall clock, with a synchronization after each call."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence

import torch


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def medians(
    calls: Sequence[Callable[[], object]],
    device: str,
    prepare: Callable[[], object] = lambda: None,
    budget: float = 0.5,
) -> list[float]:
    """Each call's median over at least 7 rounds, and over more for `budget` seconds.

    The calls take turns, so that a drift in the machine's speed touches all alike. `prepare` runs
    before each, untimed.
    """
    warm_up = 3
    rounds: list[list[float]] = []
    deadline = 0.0
    while len(rounds) < warm_up + 7 or time.perf_counter() < deadline:
        rounds.append([])
        for call in calls:
            prepare()
            synchronize(device)
            start = time.perf_counter()
            call()
            synchronize(device)
            rounds[-1].append(time.perf_counter() - start)
        if len(rounds) == warm_up:
            deadline = time.perf_counter() + budget
    return [statistics.median(times) for times in zip(*rounds[warm_up:], strict=True)]


def median_seconds(
    call: Callable[[], object],
    device: str,
    prepare: Callable[[], object] = lambda: None,
    budget: float = 0.5,
) -> float:
    return medians([call], device, prepare, budget)[0]


def copy_bandwidth(device: str) -> float:
    """Bytes a second, read and written, of a large copy."""
    source = torch.rand(1 << (27 if device == "cpu" else 30), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_seconds(lambda: target.copy_(source), device)


def describe(device: str) -> str:
    name = f"{torch.get_num_threads()} CPU threads" if device == "cpu" else None
    return f"{name or torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}"


def installed(package: str, device: str) -> bool:
    """Whether a peer for GPUs can run. If not, it says so."""
    is_there = device != "cpu" and importlib.util.find_spec(package) is not None
    if not is_there:
        print(f"Without {package}, which {'needs a GPU' if device == 'cpu' else 'is missing'}.\n")
    return is_there


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(names: Sequence[str]) -> None:
    print_row(names)
    print("|---" * len(names) + "|")
