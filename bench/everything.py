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
    "blocks.py",
    "long_lists.py",
]
ON_A_GPU = ["state_bits.py", "matrix_optimizers.py", "finetune.py", "low_precision.py"]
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
    text = report[report.index(f"| {first_column} |") :].split("\n\n")[0].replace("*", "")
    names, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in text.splitlines())
    return {row[0]: dict(zip(names, row, strict=True)) for row in rows if row}


def plot(report: str, path: Path) -> None:
    from matplotlib import pyplot

    ways = first_table(report, "ms, peak GB")
    runs = list(next(iter(ways.values())))[1:]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 2, figsize=(10, 5.2), layout="constrained", sharey=True)
    height = 0.85 / len(ways)
    ours, peers = iter(["C0", "C9"]), iter(["0.85", "0.3", "wheat", "tan", "peru"])
    for k, (way, row) in enumerate(ways.items()):
        colour = next(ours if way.startswith("lanewise") else peers)
        places = [run + height * (k - (len(ways) - 1) / 2) for run in range(len(runs))]
        for half, axes in enumerate(panels):
            values = [float(row[run].split(",")[half]) for run in runs]
            bars = axes.barh(places, values, height, color=colour, label=way.replace("`", ""))
            axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    for axes, title in zip(panels, ["A training iteration, ms", "Peak memory, GB"], strict=True):
        axes.set(title=title, xmargin=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(runs)), [run.replace(", ", "\n") for run in runs])
    panels[0].invert_yaxis()
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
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
