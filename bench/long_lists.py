"""Whether the host's time and memory grow linearly with the length of a list."""

import argparse
import time
from pathlib import Path

import torch

import lanewise as lw
from timing import describe, median_seconds, print_header, print_row, synchronize


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def measure(name: str, tensors: list[torch.Tensor], device: str) -> None:
    @lw.kernel
    def halve(x: lw.Value) -> lw.Value:
        return x * 0.5

    halve(tensors[:2], out=tensors[:2])
    before, start = resident_bytes(), time.perf_counter()
    halve(tensors, out=tensors)
    synchronize(device)
    first = time.perf_counter() - start
    grown = resident_bytes() - before
    later = median_seconds(lambda: halve(tensors, out=tensors), device)
    each = [f"{total / len(tensors):.2f}" for total in (first * 1e6, later * 1e6, grown / 1e3)]
    print_row([name, len(tensors), *each])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    print(f"{describe(device)}; for each tensor of 8 elements\n")
    print_header(["Layout", "Tensors", "First call, µs", "Later calls, µs", "Host memory, kB"])
    for count in 10_000, 100_000:
        measure("separate", [torch.ones(8, device=device) for _ in range(count)], device)
        measure("columns", list(torch.ones(8, count, device=device).unbind(1)), device)


if __name__ == "__main__":
    main()
