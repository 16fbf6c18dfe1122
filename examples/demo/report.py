"""The progress bar and the closing table."""

import statistics
import sys
from collections.abc import Iterable

from demo.training import Iteration

BAR_WIDTH = 30
LAST_LOSSES = 10


def with_progress(name: str, iterations: Iterable[Iteration], total: int) -> list[Iteration]:
    """Redraws one line on a terminal, and prints about five elsewhere."""
    is_terminal = sys.stdout.isatty()
    run = []
    for done, iteration in enumerate(iterations, 1):
        run.append(iteration)
        if is_terminal or done == total or done % max(total // 5, 1) == 0:
            bar = ("#" * (BAR_WIDTH * done // total)).ljust(BAR_WIDTH, ".")
            end = "\r" if is_terminal and done < total else "\n"
            line = f"{name:9}[{bar}] {done:4}/{total}  loss {iteration.loss:7.4f}"
            print(line, end=end, flush=True)
    return run


def median_ms(run: list[Iteration], of_step: bool) -> float | None:
    times = [each.seconds for each in run if each.times_step == of_step and not each.skipped]
    return 1e3 * statistics.median(times) if times else None


def print_row(label: str, *cells: object) -> None:
    print(f"{label:28}" + "".join(f"{cell:>12}" for cell in cells))


def print_comparison(theirs: list[Iteration], ours: list[Iteration], peaks: list[int]) -> None:
    runs = theirs, ours
    print_row("", "PyTorch", "lanewise", "gain")
    print_row("First loss", *(f"{run[0].loss:.4f}" for run in runs))
    last = [[each.loss for each in run[-LAST_LOSSES:]] for run in runs]
    print_row(f"Mean of last {len(last[0])} losses", *(f"{statistics.mean(x):.4f}" for x in last))
    print_row("Steps skipped on overflow", *(sum(each.skipped for each in run) for run in runs))
    for label, of_step in [("Optimizer step", True), ("Whole iteration", False)]:
        before, after = (median_ms(run, of_step) for run in runs)
        if before is not None and after is not None:
            cells = f"{before:.3f}", f"{after:.3f}", f"{before / after:.2f}x"
            print_row(f"{label}, median ms", *cells)
    print_row("Peak memory, MB", *(f"{x / 1e6:.1f}" for x in peaks), f"{peaks[0] / peaks[1]:.2f}x")
