"""Runs every benchmark beside its peers, and draws the README's plot from the report."""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent
ON_ANY_DEVICE = [
    "iteration.py",
    "step.py",
    "elementwise.py",
    "layers.py",
    "optimizers.py",
    "long_lists.py",
]
ON_A_GPU = ["finetune.py", "low_precision.py", "matrix_optimizers.py", "state_bits.py"]
PLOTTED_JOBS = [
    "gelu bfloat16",
    "cast bfloat16 to float32",
    "cast float32 to int8",
    "where 5-d mask bfloat16",
    "where transposed bfloat16",
    "chain bfloat16",
]
Table = dict[str, dict[str, str]]


def run(device: str) -> str:
    lines = []
    for script in ON_ANY_DEVICE + (ON_A_GPU if device != "cpu" else []):
        command = [sys.executable, str(HERE / script), "--device", device]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in itertools.chain([f"\n## {script}\n\n"], process.stdout or []):
                print(line, end="", flush=True)
                lines.append(line)
        if process.returncode != 0:
            sys.exit(f"{script} failed")
    return "".join(lines)


def first_table(report: str, first_column: str) -> Table:
    """By row, and then by column."""
    text = report[report.index(f"| {first_column} |") :].split("\n\n")[0]
    names, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in text.splitlines())
    return {row[0]: dict(zip(names, row, strict=True)) for row in rows if row}


def plot(report: str, path: Path) -> None:
    from matplotlib import pyplot

    steps, jobs = first_table(report, "List"), first_table(report, "Job")
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
    bars = left.barh(list(steps), [float(row["Times"]) for row in steps.values()])
    left.bar_label(bars, fmt="%.1f×", padding=3)  # noqa: RUF001
    left.set(title="The whole step: times as fast as PyTorch's", xmargin=0.15)
    colours = {"lanewise": "C0", "PyTorch": "silver", "torch.compile": "gray"}
    for shift, (peer, colour) in enumerate(colours.items(), -1):
        places = [k + 0.3 * shift for k in range(len(PLOTTED_JOBS))]
        shares = [float(jobs[job][peer]) for job in PLOTTED_JOBS]
        right.bar_label(right.barh(places, shares, 0.3, label=peer, color=colour), padding=3)
    right.set(title="One tensor: % of the memory limit", xmargin=0.1)
    right.set_yticks(range(len(PLOTTED_JOBS)), PLOTTED_JOBS)
    figure.legend(loc="outside lower right", ncols=3, frameon=False)
    for axes in left, right:
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="needs matplotlib")
    parser.add_argument("--report", type=Path, help="takes the tables from here, and runs nothing")
    given = parser.parse_args()
    report = given.report.read_text() if given.report else run(given.device)
    if given.plot:
        plot(report, given.plot)


if __name__ == "__main__":
    main()
