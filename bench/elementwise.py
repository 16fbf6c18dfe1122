"""Activations, casts, where and a user's kernel, beside PyTorch, torch.compile and XNNPACK."""

import argparse
import re
from functools import partial

import torch

import lanewise as lw
from jobs import Call, Job, all_jobs
from timing import copy_bandwidth, describe, medians, print_header, print_row

IN_CACHE = 1 << 18


def repeated(call: Call, times: int) -> None:
    for _ in range(times):
        call()


def check(job: Job) -> None:
    """A wrong answer is not worth timing. The tests hold the results to much more."""
    job.ours()
    if job.formula is not None:
        step = 0.13 if job.out.element_size() == 1 else 0.02
        expected = job.formula(*job.inputs).float()
        assert torch.isclose(job.out.float(), expected, step, 0.02).all(), job.name


def eager(job: Job) -> Call | None:
    return job.eager or (job.formula and partial(job.formula, *job.inputs))


def compiled(job: Job) -> Call | None:
    torch.compiler.reset()
    return job.formula and partial(torch.compile(job.formula, dynamic=False), *job.inputs)


def speeds_of(job: Job, calls: list[Call | None], repeats: int = 1) -> list[float | None]:
    """Bytes a second. `repeats` calls share a synchronization."""
    timed = [partial(repeated, call, repeats) for call in calls if call is not None]
    seconds = iter(medians(timed, job.out.device.type, budget=0.05))
    return [None if call is None else job.bytes * repeats / next(seconds) for call in calls]


def cells(speeds: list[float | None], unit: float, digits: int) -> list[str]:
    return ["" if each is None else f"{each / unit:.{digits}f}" for each in speeds]


def out_of_cache(pattern: str, device: str, power: int, compiles: str) -> None:
    limit = copy_bandwidth(device)
    print(f"{describe(device)}; 2^{power} elements, as % of a {limit / 1e9:.0f} GB/s copy\n")
    print_header(["Job", "lanewise", "PyTorch", "torch.compile"])
    for job in all_jobs(1 << power, device):
        if re.search(pattern, job.name):
            check(job)
            calls = [job.ours, eager(job), compiled(job) if re.search(compiles, job.name) else None]
            print_row([job.name, *cells(speeds_of(job, calls), limit / 100, 0)])


def in_cache(pattern: str) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    print(f"\nOne thread, {lw.get_simd_target()}, {IN_CACHE} elements in cache, GB/s\n")
    print_header(["Job", "lanewise", "PyTorch", "XNNPACK", "% of the faster"])
    for job in all_jobs(IN_CACHE, "cpu"):
        if re.search(pattern, job.name) and (eager(job) or job.xnnpack):
            speeds = speeds_of(job, [job.ours, eager(job), job.xnnpack], 5)
            best = max(each or 0 for each in speeds[1:])
            print_row([job.name, *cells(speeds, 1e9, 1), *cells(speeds[:1], best / 100, 0)])
    torch.set_num_threads(threads)


def small_calls(device: str) -> None:
    print("\nHost time of a call on 16 elements, µs\n")
    print_header(["Call", "lanewise", "PyTorch"])
    x = torch.randn(16, device=device)
    mask = x > 0
    for name, arguments in ("tanh", [x]), ("relu_", [x]), ("where", [mask, x, x]):
        calls = [partial(getattr(each, name), *arguments) for each in (lw, torch)]
        times = medians([partial(repeated, call, 500) for call in calls], device, budget=0.2)
        print_row([name, *(f"{seconds / 500 * 1e6:.2f}" for seconds in times)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the jobs")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--log2-elements", type=int, help="28 on a GPU and 26 on the CPU")
    parser.add_argument("--compile", default="", metavar="PATTERN", help="torch.compile's jobs")
    parser.add_argument("--only", choices=["large", "cached", "small"], help="one of the tables")
    arguments = parser.parse_args()
    device = arguments.device

    if arguments.only in (None, "large"):
        power = arguments.log2_elements or (26 if device == "cpu" else 28)
        out_of_cache(arguments.pattern, device, power, arguments.compile)
    if arguments.only in (None, "cached") and device == "cpu":
        in_cache(arguments.pattern)
    if arguments.only in (None, "small"):
        small_calls(device)


if __name__ == "__main__":
    main()
