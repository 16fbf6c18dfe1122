"""The commands `lanewise verify` and `lanewise digests`."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from lanewise import _core

# By the first word of a case's name. The other words are functions' names.
_KINDS = {
    "cast": "casts",
    **dict.fromkeys(["bitcast", "join_words", "split_words"], "bit moves"),
    **dict.fromkeys(["quantize", "dequantize", "quantized"], "quantization"),
    "pinned": "pinned functions",
    "group": "groups",
    "blocks": "block formats",
}


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    width = 40
    start = time.monotonic()
    drawn = 0.0

    def draw(done: int, total: int) -> None:
        nonlocal drawn
        now = time.monotonic()
        if now - drawn >= 0.1:
            drawn = now
            part = done / max(total, 1)
            bar = "#" * int(width * part)
            sys.stderr.write(f"\r[{bar:{width}}] {part:4.0%} {now - start:.0f} s")
            sys.stderr.flush()

    try:
        yield draw
    finally:
        sys.stderr.write("\r\x1b[K")
        sys.stderr.flush()


def _summary(reports: list[_core.Report]) -> Iterator[str]:
    """A line for each kind of case."""
    kinds: dict[str, list[_core.Report]] = {}
    for report in reports:
        kinds.setdefault(_KINDS.get(report.name.split("/")[0], "functions"), []).append(report)
    for kind, own in kinds.items():
        passed = sum(report.passed for report in own)
        checked = sum(report.checked for report in own)
        yield f"{kind:17}{passed:5} of {len(own):4} passed{checked:22,} results"


def _verify(arguments: argparse.Namespace) -> int:
    if arguments.list:
        print(*_core.case_names(arguments.pattern, arguments.device, arguments.native), sep="\n")
        return 0
    if arguments.simd is not None:
        _core.set_simd_target(arguments.simd)
    if arguments.threads > 0:
        _core.set_num_threads(arguments.threads)
    start = time.monotonic()
    with _progress_bar() as progress:
        reports, interrupted = _core.run_cases(
            arguments.pattern,
            arguments.device,
            native=arguments.native,
            quick=arguments.quick,
            fraction=arguments.fraction,
            samples=arguments.samples,
            seed=arguments.seed,
            memory_limit=None if arguments.memory is None else arguments.memory << 20,
            threads=arguments.threads,
            progress=progress,
        )
    failures = [report for report in reports if not report.passed]
    verdict = (
        f"{len(failures)} of {len(reports)} cases failed on {arguments.device}; "
        f"{sum(report.checked for report in reports):,} results in {time.monotonic() - start:.1f} s"
    )
    if arguments.json:
        print(_core.reports_as_json(reports), end="")
    else:
        if shown := reports if arguments.verbose else failures:
            print(_core.reports_as_table(shown))
        print(*_summary(reports), verdict, sep="\n")
    if interrupted:
        sys.stdout.flush()
        print("lanewise: interrupted; only the finished cases are counted", file=sys.stderr)
        return 130
    return 1 if failures else 0


def _digests(arguments: argparse.Namespace) -> int:
    regenerate = _core.regenerate_digests if arguments.table == "casts" else _core.regenerate_pinned
    with _progress_bar() as progress:
        text = regenerate(arguments.pattern, progress)
    print(text, end="")
    return 0


def _below(limit: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not 0 <= int(text) < limit:
            raise argparse.ArgumentTypeError(f"is {text}, but must be from 0 to {limit - 1}")
        return int(text)

    return count


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    verify = commands.add_parser("verify", help="hold casts, functions and groups to an oracle")
    verify.set_defaults(run=_verify)
    add = verify.add_argument
    add("pattern", nargs="?", default="", help="a part of the cases' names; * and ? are wildcards")
    add("--device", default="cpu")
    thinning = verify.add_mutually_exclusive_group().add_argument
    thinning("--quick", action="store_true", help="special values, ties and a thin sample")
    thinning("--fraction", type=float, metavar="F", help="thin the large sweeps evenly")
    add("--native", action="store_true", help="test the device's own conversions, uncorrected")
    add("-v", "--verbose", action="store_true", help="print every case, not only the failures")
    add("--json", action="store_true", help="print every case as JSON")
    add("--list", action="store_true", help="print the cases' names, and run nothing")
    add("--samples", type=_below(2**32 + 1), metavar="N", help="random inputs of a sampled sweep")
    add("--seed", type=_below(2**64), default=0, metavar="N")
    add("--memory", type=_below(2**32), metavar="MIB", help="the limit for batches; 64 by default")
    add("--threads", type=_below(1025), default=0, metavar="N", help="by default, every core")
    add("--simd", metavar="TARGET", help="the CPU's SIMD target, such as avx2")

    digests = commands.add_parser("digests", help="print a regenerated table of digests")
    digests.set_defaults(run=_digests)
    digests.add_argument("table", choices=["casts", "functions"])
    digests.add_argument("pattern", nargs="?", default="", help="other cases keep their digests")
