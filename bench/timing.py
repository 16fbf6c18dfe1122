"""How every benchmark measures: warm, by the wall clock, with a synchronization after each call."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def median_seconds(
    call: Callable[[], object],
    device: str,
    prepare: Callable[[], object] = lambda: None,
    budget: float = 0.5,
) -> float:
    """The median of at least 7 calls, and of more for `budget` seconds. `prepare` is not timed."""
    warm_up = 3
    times: list[float] = []
    deadline = 0.0
    while len(times) < warm_up + 7 or time.perf_counter() < deadline:
        prepare()
        synchronize(device)
        start = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - start)
        if len(times) == warm_up:
            deadline = time.perf_counter() + budget
    return statistics.median(times[warm_up:])


def copy_bandwidth(device: str) -> float:
    """Bytes a second, read and written, of a large copy."""
    source = torch.rand(1 << (27 if device == "cpu" else 30), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_seconds(lambda: target.copy_(source), device)


def describe(device: str) -> str:
    name = f"{torch.get_num_threads()} CPU threads" if device == "cpu" else None
    return f"{name or torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}"


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(names: Sequence[str]) -> None:
    print_row(names)
    print("|---" * len(names) + "|")
