"""Casts beside PyTorch: against the memory limit, and on one CPU thread in cache."""

import argparse
import functools
from collections.abc import Callable

import torch

import lanewise as lw
from timing import copy_bandwidth, describe, median_seconds, print_header, print_row

PAIRS = [
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.float16),
    (torch.float32, torch.int8),
    (torch.bfloat16, torch.float8_e4m3fn),
]
MODES = ["nearest_even", "toward_zero", "up", "down", "stochastic"]
IN_CACHE = 1 << 16


def repeated(call: Callable[[], object], times: int) -> None:
    for _ in range(times):
        call()


def table(device: str, count: int, repeats: int, limit: float | None) -> None:
    """`repeats` calls share a synchronization. Without a limit, speeds are in GB/s."""
    unit, suffix = (limit / 100, "%") if limit else (1e9, "")
    print_header(["cast", "PyTorch", "default", "times PyTorch", *MODES])

    def speed(call: Callable[[], object], size: int) -> float:
        timed = functools.partial(repeated, call, repeats)
        return size * repeats / median_seconds(timed, device, budget=0.05) / unit

    values = torch.randn(count, device=device).mul_(20)
    for source, target in PAIRS:
        x = values.to(source)
        out = torch.empty(count, dtype=target, device=device)
        size = x.nbytes + out.nbytes
        expected = x.clamp(-128, 127).to(target) if target == torch.int8 else x.to(target)
        assert torch.equal(lw.cast(x, target).view(torch.uint8), expected.view(torch.uint8))

        theirs = speed(functools.partial(out.copy_, x), size)
        ours = [
            speed(functools.partial(lw.cast, x, target, mode, out=out), size)
            for mode in [None, *MODES]
        ]
        cells = [f"{value:.0f}{suffix}" for value in [theirs, *ours]]
        name = f"{source} to {target}".replace("torch.", "")
        print_row([name, *cells[:2], f"{ours[0] / theirs:.2f}", *cells[2:]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--log2-elements", type=int, help="28 on a GPU and 26 on the CPU")
    arguments = parser.parse_args()
    device = arguments.device
    power = arguments.log2_elements or (26 if device == "cpu" else 28)

    limit = copy_bandwidth(device)
    print(f"{describe(device)}; 2^{power} elements, as a share of a {limit / 1e9:.0f} GB/s copy\n")
    table(device, 1 << power, 1, limit)
    if device == "cpu":
        torch.set_num_threads(1)
        print(f"\nOne thread, {IN_CACHE} elements in cache, GB/s\n")
        table(device, IN_CACHE, 20, None)


if __name__ == "__main__":
    main()
